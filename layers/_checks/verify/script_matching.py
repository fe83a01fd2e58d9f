"""Matching each of a rank's parameters in a script with its counterpart in one process.

A path is not enough: every pipeline stage may call its first layer "0", and a script may have
several models. So values decide, and a parameter that has none of its own, such as a bias of
zeros, follows its neighbours. A wrong choice cannot make a wrong run pass, as all is then compared.
"""

from collections.abc import Collection

import torch

from .script_recording import ParameterHistory, ReferenceRun
from .step_record import ShardCopy

_CORNER = 16  # elements of each dimension, which are enough to tell initial values apart


def find_counterparts(
    histories: list[ParameterHistory],
    gradients: list[ShardCopy | None],
    reference: ReferenceRun,
    taken: Collection[str | None],
) -> None:
    """Set the `counterpart` of each of one model's `histories`.

    Args:
        gradients: The first gradient of each.
        taken: The counterparts of this rank's other models.
    """
    places = {label: place for place, label in enumerate(reference.histories)}
    free = {label: theirs for label, theirs in reference.histories.items() if label not in taken}
    offsets: dict[int, int] = {}  # from the places here to those there, where values have decided
    undecided: dict[int, list[str]] = {}
    for place, (history, gradient) in enumerate(zip(histories, gradients, strict=True)):
        labels = _candidates(history, free)
        same = [label for label in labels if _start_alike(history, free[label])]
        if len(same) > 1:
            matching = [label for label in same if reference.matches_gradient(gradient, label, 0)]
            same = matching or same
        if len(same) == 1:
            history.counterpart = same[0]
            offsets[place] = places[same[0]] - place
            del free[same[0]]
        else:
            undecided[place] = same or labels

    for place, labels in undecided.items():
        history = histories[place]
        neighbour = min(offsets, key=lambda other: abs(other - place), default=None)
        ranking = {
            label: (
                0 if neighbour is None else abs(places[label] - place - offsets[neighbour]),
                not _share_a_name(history, free[label]),
            )
            for label in [label for label in labels if label in free] or _candidates(history, free)
        }
        if ranking:
            history.counterpart = min(ranking, key=ranking.__getitem__)
            del free[history.counterpart]


def _candidates(history: ParameterHistory, free: dict[str, ParameterHistory]) -> list[str]:
    same_name = [label for label, theirs in free.items() if _share_a_name(history, theirs)]
    if history.is_named and same_name:
        return same_name
    return [label for label, theirs in free.items() if theirs.shape == history.shape] or same_name


def _share_a_name(ours: ParameterHistory, theirs: ParameterHistory) -> bool:
    return not set(ours.names).isdisjoint(theirs.names)


def _start_alike(ours: ParameterHistory, theirs: ParameterHistory) -> bool:
    held, spec = ours.initial
    if ours.shape != theirs.shape or not spec.pieces:
        return False
    corner = (slice(_CORNER),) * held.dim()
    found = held[spec.pieces[0].in_local][corner]
    expected = theirs.initial[0][spec.pieces[0].in_whole][corner]
    return torch.allclose(found.double(), expected.double(), rtol=1e-2)
