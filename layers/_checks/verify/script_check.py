"""`verify SCRIPT`: comparing the recordings of a script on a layout and in one process."""

import math
from collections.abc import Iterator

import torch

from parallel_state import AgreementError
from parallel_state._validation import name_ranks

from .compare import Deviation, Quantity, compare_initial_values, compare_step
from .report import ADVICE, counted, notes_on_rounding, require_match
from .script_recording import ParameterHistory, Recording, ReferenceRun, records_of
from .step_record import StepRecord

# No activation is compared, so a gradient is also where a fault of the forward pass shows.
_ADVICE = ADVICE | {
    "gradient": (
        "Look at the loss's divisor, at how the batch and the sequence are split, at dropout, and "
        "at how gradients are summed. If each replica has a batch of its own, pass --keep-dp."
    ),
    "update": f"{ADVICE['update']} No setting may depend on the number of ranks.",
}


def reference_of(recordings: list[Recording], tolerance: float | None) -> ReferenceRun:
    """Join the recordings of the run in one process, or on its replicas, for a comparison.

    Raises:
        AgreementError: It leaves too little to compare.
    """
    steps = max(recording.steps for recording in recordings)
    if not steps:
        raise AgreementError(
            "The script took no optimiser step, so there is nothing to compare. It must step a "
            "torch.optim.Optimizer in the process that it is started in."
        )
    if waiting := [name for recording in recordings for name in recording.waiting_optimizers]:
        raise AgreementError(
            f"One optimiser had taken {counted(steps, 'step')}, but another ({waiting[0]}) had "
            "taken none, so its parameters cannot be compared. Raise --steps."
        )
    reference = ReferenceRun(recordings, tolerance)
    by_hand = [
        label
        for label, history in reference.histories.items()
        if history.has_gradient and history.has_changed and not history.steps
    ]
    by_hand += [module for recording in recordings for module in recording.trained_by_hand]
    if by_hand and not any(recording.has_loose_tensors for recording in recordings):
        raise AgreementError(
            f"{by_hand[0]} is trained, but by no torch.optim.Optimizer, so its gradients cannot be "
            "compared. Update it in the step() of one."
        )
    if not any(grad.any() for one in reference.records for grad, _ in one.gradients.values()):
        raise AgreementError(
            "No optimiser step saw a gradient that is not zero, so the comparison could not fail. "
            "Call backward() before step(), and zero_grad() after it."
        )
    has_ours = any(history.is_ours for one in recordings for history in _trained(one))
    if not has_ours and any(recording.has_our_layers for recording in recordings):
        raise AgreementError(
            "The script has layers of ours with trainable parameters, but no optimiser step saw a "
            "gradient of theirs, so they were not compared. Train them with a "
            f"torch.optim.Optimizer, or freeze them.{_advice_if_ended_early(recordings)}"
        )
    return reference


def compare_runs(
    reference: ReferenceRun, recordings: list[Recording], tolerance: float | None
) -> str:
    """Compare the layout's `recordings`, which are by rank, with `reference`. Returns a summary.

    Raises:
        AgreementError: It names the first difference.
    """
    _require_steps(recordings)
    hints = _rematch_repeated_parameters(reference, recordings) + _hints(reference, recordings)
    runs = [*reference.recordings, *recordings]
    steps = max(run.steps for run in runs)
    held = {history.counterpart for one in recordings for history in one.histories}
    compared = [one for label, one in reference.histories.items() if one.steps or label in held]
    expected = records_of(compared, steps, runs)
    limit = expected[0].default_tolerance if tolerance is None else tolerance

    deviations = [list(_compare_rank(one, recordings, expected)) for one in recordings]
    wrong = {one.quantity for own in deviations for one in own if one.error > limit}
    unseen = [one for one in _unseen_gradients(expected, recordings) if one.quantity not in wrong]
    deviations = [own + unseen for own in deviations]

    flipped = sum(recording.flipped_tokens for recording in recordings)
    notes = notes_on_rounding(expected[0].in_fp8, None, flipped)
    lines = require_match(expected, deviations, limit, name_ranks, hints + notes, _ADVICE)
    _require_parallel_training(recordings)
    if frozen := len(reference.histories) - len(compared):
        lines.append(
            f"  not compared:  {counted(frozen, 'initial value')} that no optimiser trains"
        )
    lines.append(f"  steps:         {steps}")
    if not all(run.has_ended for run in runs):
        lines.append("The script was ended early. Nothing that it does later was compared.")
    return "\n".join(lines + notes)


def _trained(recording: Recording) -> list[ParameterHistory]:
    """The parameters for which an optimiser has seen a gradient that is not zero."""
    return [
        history
        for history in recording.histories
        if any(step.gradient is not None and step.gradient[0].any() for step in history.steps)
    ]


def _advice_if_ended_early(recordings: list[Recording]) -> str:
    if all(recording.has_ended for recording in recordings):
        return ""
    return " The script was ended early: if that training comes later, raise --steps."


def _require_parallel_training(recordings: list[Recording]) -> None:
    """Refuse a run in which every rank trained alone, as that matches on any layout."""
    if len(recordings) == 1 or not any(recording.has_layout for recording in recordings):
        return
    trained = [_trained(recording) for recording in recordings]
    if any(history.is_parallel for own in trained for history in own):
        return
    first, *others = (torch.tensor([history.local_gradient for history in own]) for own in trained)
    if all(own.shape == first.shape and torch.allclose(own, first, atol=0) for own in others):
        raise AgreementError(
            "The script makes a layout, but every rank computed all that was compared by itself, "
            "so the layout was not tested. Split the model or its batch over the ranks, and train "
            f"it with a torch.optim.Optimizer.{_advice_if_ended_early(recordings)}"
        )


def _require_steps(recordings: list[Recording]) -> None:
    """Refuse ranks that took no step, unless they have nothing to train or their stage is idle."""
    stepping_stages = {recording.stage for recording in recordings if recording.steps}

    def may_take_no_step(recording: Recording) -> bool:
        is_idle_stage = recording.stage not in {None, *stepping_stages}
        has_nothing_to_train = is_idle_stage or not recording.has_trainable_parameters
        return recording.has_run_a_module and has_nothing_to_train

    idle = [rank for rank, one in enumerate(recordings) if not (one.steps or may_take_no_step(one))]
    if idle:
        raise AgreementError(
            f"The script took no optimiser step on {name_ranks(idle)}, as it did in one process. "
            "Every rank that holds a trained parameter must step."
        )


def _rematch_repeated_parameters(reference: ReferenceRun, recordings: list[Recording]) -> list[str]:
    """Match a parameter that was taken for an earlier stage's with one that no rank holds.

    Returns a hint on the cause, if there was such a parameter.
    """
    first_stages: dict[str | None, int] = {}
    for recording in sorted(recordings, key=lambda recording: recording.stage or 0):
        for history in recording.histories:
            first_stages.setdefault(history.counterpart, recording.stage or 0)
    hints = []
    for recording in recordings:
        lost = {
            label: history.shape
            for label, history in reference.histories.items()
            if history.steps and label not in first_stages
        }
        for history in recording.histories:
            first = first_stages[history.counterpart]
            is_repeat = history.counterpart is not None and first < (recording.stage or 0)
            labels = [label for label, shape in lost.items() if shape == history.shape]
            if is_repeat and labels and history.steps and not history.is_named:
                history.counterpart = labels[0]
                del lost[labels[0]]
                hints.append(
                    f"Stage {recording.stage} seems to repeat the initial values of stage {first}, "
                    "as nn.init does if both have the same seed."
                )
    return hints[:1]


def _hints(reference: ReferenceRun, recordings: list[Recording]) -> list[str]:
    """Sentences on what may explain a difference between the runs."""
    both = reference.recordings, recordings
    hints = []
    alone, here = (max(one.steps for one in run) for run in both)
    if alone != here:
        hints.append(f"One process took {counted(alone, 'step')}, and this layout took {here}.")
    elif len({max(one.scaler_updates for one in run) for run in both}) > 1:
        hints.append("The loss scaler skipped other steps in the two runs. Lower its init_scale.")
    if any(one.has_loose_tensors for one in recordings):
        hints.append(
            "An optimiser has tensors that are neither a module's parameters nor copies of them. "
            "They were taken to be whole, so shards of a flat buffer cannot be compared."
        )
    return hints


def _compare_rank(
    recording: Recording, recordings: list[Recording], expected: list[StepRecord]
) -> Iterator[Deviation]:
    # A stage may keep other stages' parameters, which it does not use.
    peers = [recording]
    if recording.stage is not None:
        peers = [one for one in recordings if one.stage == recording.stage]
    used = {h.counterpart for peer in peers for h in peer.histories if h.has_gradient}
    own = {history.counterpart: history for history in recording.histories}

    (first,) = records_of(recording.histories, 1)
    for deviation in compare_initial_values(first, expected[0]):
        history = own[deviation.quantity.name]
        yield deviation._replace(is_certain=history.is_frozen or history.counterpart in used)
    for history in recording.histories:
        if history.counterpart is None and history.has_gradient and history.steps:
            quantity = Quantity("initial value", history.names[0])
            yield Deviation(quantity, math.inf, remark="one process has no such parameter")

    trained = [h for h in recording.histories if h.counterpart in used and not h.has_changed]
    for record, reference in zip(records_of(trained, len(expected)), expected, strict=True):
        yield from compare_step(record, reference)


def _unseen_gradients(
    expected: list[StepRecord], recordings: list[Recording]
) -> Iterator[Deviation]:
    """The gradients of which some element has reached no rank's optimiser."""
    by_rank = [records_of(one.histories, len(expected)) for one in recordings]
    for step, record in enumerate(expected):
        for label, (gradient, _) in record.gradients.items():
            is_missing = torch.ne(gradient, 0)
            specs = [
                own[step].gradients[label][1] for own in by_rank if label in own[step].gradients
            ]
            for spec in specs:
                for piece in spec.pieces if spec.global_shape == gradient.shape else ():
                    is_missing[piece.in_whole] = False
            if is_missing.any():
                remark = "no rank's optimiser sees it, or a part of it"
                yield Deviation(Quantity("gradient", label, step=step), math.inf, remark=remark)
