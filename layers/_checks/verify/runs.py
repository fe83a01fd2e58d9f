"""Comparing a script's run on a layout with its run in one process."""

import math
from collections.abc import Iterator

import torch

from parallel_state import AgreementError
from parallel_state._validation import name_ranks

from .compare import (
    Finding,
    Subject,
    compare_gradients,
    compare_initial_values,
    compare_updates,
    default_tolerance,
)
from .recording import History, Recording, Reference, records_of
from .routing import note_of_flips
from .trace import Record
from .verdict import ADVICE, fp8_note, judge

# No activation is compared, so a gradient is also where a fault of the forward pass shows.
_ADVICE = ADVICE | {
    "gradient": (
        "Look at the loss's divisor, at how the batch and the sequence are split, at dropout, and "
        "at how gradients are summed. If each replica has a batch of its own, pass --keep-dp."
    ),
    "update": f"{ADVICE['update']} No setting may depend on the number of ranks.",
}


def reference_of(recordings: list[Recording], tolerance: float | None) -> Reference:
    """One process's run, ready for a comparison.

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
            f"One optimiser had taken {_count(steps, 'step')}, but another ({waiting[0]}) had "
            "taken none, so its parameters cannot be compared. Raise --steps."
        )
    reference = Reference(recordings, tolerance)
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


def compare_runs(reference: Reference, recordings: list[Recording], tolerance: float | None) -> str:
    """Say what matched. `recordings` is by rank.

    Raises:
        AgreementError: It names the first difference.
    """
    _require_steps(recordings)
    hints = _separate_stages(reference, recordings) + _hints(reference, recordings)
    runs = [*reference.recordings, *recordings]
    steps = max(run.steps for run in runs)
    expected = records_of(list(reference.histories.values()), steps, runs)
    limit = default_tolerance(expected[0]) if tolerance is None else tolerance

    findings = [list(_compare_rank(one, recordings, reference, expected)) for one in recordings]
    wrong = {finding.subject for own in findings for finding in own if finding.error > limit}
    for gap in _gaps(expected, recordings):
        if gap.subject not in wrong:
            for own in findings:
                own.append(gap)

    held = {history.counterpart for one in recordings for history in one.histories}
    labels = [name for name, one in reference.histories.items() if one.steps or name in held]
    subjects = [Subject("initial value", label) for label in labels]
    for step in range(steps):
        subjects += [Subject("gradient", label, step=step) for label in reversed(labels)]
        subjects += [Subject("update", label, step=step) for label in labels]

    notes = "\n" + fp8_note(is_managed=None) if expected[0].in_fp8 else ""
    notes += note_of_flips(sum(recording.flipped for recording in recordings))
    try:
        summary = judge(subjects, findings, limit, name_ranks, _ADVICE)
    except AgreementError as error:
        raise AgreementError("\n".join([str(error), *hints]) + notes) from None
    _require_parallel_training(recordings)
    if frozen := len(reference.histories) - len(labels):
        summary += f"\n  not compared:  {_count(frozen, 'initial value')} that no optimiser trains"
    if not all(run.has_ended for run in runs):
        notes = f"\nThe script was ended early. Nothing that it does later was compared.{notes}"
    return f"{summary}\n  steps:         {steps}{notes}"


def _trained(recording: Recording) -> list[History]:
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
    """A model that every rank fits alone matches one process whatever the layout does."""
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
    """Only a rank that has nothing to train, or a whole stage, may go without steps."""
    stepping_stages = {recording.stage for recording in recordings if recording.steps}

    def may_rest(recording: Recording) -> bool:
        is_resting_stage = recording.stage not in {None, *stepping_stages}
        has_nothing_to_train = is_resting_stage or not recording.has_trainable_parameters
        return recording.has_run_a_module and has_nothing_to_train

    if idle := [rank for rank, one in enumerate(recordings) if not (one.steps or may_rest(one))]:
        raise AgreementError(
            f"The script took no optimiser step on {name_ranks(idle)}, as it did in one process. "
            "Every rank that holds a trained parameter must step."
        )


def _separate_stages(reference: Reference, recordings: list[Recording]) -> list[str]:
    """Give a parameter that has passed for an earlier stage's a counterpart that no rank holds."""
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


def _hints(reference: Reference, recordings: list[Recording]) -> list[str]:
    """What may explain a difference."""
    both = reference.recordings, recordings
    hints = []
    alone, here = (max(one.steps for one in run) for run in both)
    if alone != here:
        hints.append(f"One process took {_count(alone, 'step')}, and this layout took {here}.")
    elif len({max(one.scaler_updates for one in run) for run in both}) > 1:
        hints.append("The loss scaler skipped other steps in the two runs. Lower its init_scale.")
    if any(one.has_loose_tensors for one in recordings):
        hints.append(
            "An optimiser has tensors that are neither a module's parameters nor copies of them. "
            "They were taken to be whole, so shards of a flat buffer cannot be compared."
        )
    return hints


def _compare_rank(
    recording: Recording, recordings: list[Recording], reference: Reference, expected: list[Record]
) -> Iterator[Finding]:
    # A stage may keep other stages' parameters, which it does not use.
    peers = [recording]
    if recording.stage is not None:
        peers = [one for one in recordings if one.stage == recording.stage]
    used = {h.counterpart for peer in peers for h in peer.histories if h.has_gradient}
    own = {history.counterpart: history for history in recording.histories}

    (first,) = records_of(recording.histories, 1, runs=())
    for finding in compare_initial_values(first, expected[0]):
        history = own[finding.subject.name]
        yield finding._replace(is_certain=history.is_frozen or history.counterpart in used)
    for history in recording.histories:
        if history.counterpart is None and history.has_gradient and history.steps:
            subject = Subject("initial value", history.names[0])
            yield Finding(subject, math.inf, remark="one process has no such parameter")

    trained = [h for h in recording.histories if h.counterpart in used and not h.has_changed]
    records = records_of(trained, len(expected), runs=())
    for step, pair in enumerate(zip(records, expected, strict=True)):
        for finding in (*compare_gradients(*pair), *compare_updates(*pair)):
            kind, label, _, _ = finding.subject
            if kind == "gradient":
                finding = _with_clipping(finding, step, own[label], reference.histories[label])
            yield finding._replace(subject=Subject(kind, label, step=step))


def _with_clipping(finding: Finding, step: int, *both: History) -> Finding:
    """The worse of `finding` and the difference in size that clipping has taken away."""
    ours, theirs = (one.steps[step].clipped_by if step < len(one.steps) else None for one in both)
    if not ours or not theirs or abs(theirs / ours - 1) <= 2 * finding.error:
        return finding
    remark = f"before clipping, it is {theirs / ours:.4g} times what it should be"
    return finding._replace(error=abs(theirs / ours - 1), remark=remark)


def _gaps(expected: list[Record], recordings: list[Recording]) -> Iterator[Finding]:
    """The gradients of which some element has reached no rank's optimiser."""
    by_rank = [records_of(one.histories, len(expected), runs=()) for one in recordings]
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
                yield Finding(Subject("gradient", label, step=step), math.inf, remark=remark)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
