"""Measuring how far a rank's `StepRecord` is from that of one process."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from .step_record import ShardCopy, StepRecord, rms

_LEAST_UPDATE = 1e-3  # of its weight, whose last bit would be a large part of a smaller update


class Quantity(NamedTuple):
    """One tensor to compare, such as a parameter's gradient in the second step."""

    kind: str  # "initial value", "input", "output", "loss", "gradient" or "update"
    name: str = ""
    call: int = 0
    step: int = 0

    def __str__(self) -> str:
        text = f"the {self.kind} of {self.name or 'the model'}"
        if self.kind == "loss":
            text = "the loss"
        if self.call:
            text += f" (call {self.call + 1})"
        return f"{text} in step {self.step + 1}" if self.step else text


class Deviation(NamedTuple):
    """How far one rank's part of a quantity is from one process's. It may be within tolerance."""

    quantity: Quantity
    error: float  # relative to the whole tensor in one process
    # If false, a difference may come from our wrong guess at which part the rank holds.
    is_certain: bool = True
    remark: str = ""
    # If this is an output that matches, earlier uncertain differences in that module are no faults.
    scope: str = ""


def quantities_of(references: Sequence[StepRecord]) -> list[Quantity]:
    """Everything that one process computed in its steps, in order."""
    quantities = [Quantity("initial value", name) for name in references[0].initial]
    for step, reference in enumerate(references):
        backward = dict.fromkeys([*reference.gradient_order, *reversed(reference.initial)])
        quantities += [
            *(Quantity(*key, step) for key in reference.activations),
            Quantity("loss", step=step),
            *(Quantity("gradient", name, step=step) for name in backward),
            *(Quantity("update", name, step=step) for name in reference.updates),
        ]
    return quantities


def compare_initial_values(record: StepRecord, reference: StepRecord) -> Iterator[Deviation]:
    for name, shard in record.initial.items():
        quantity = Quantity("initial value", name)
        if name not in reference.initial:
            yield Deviation(quantity, math.inf, remark="one process has no such parameter")
        elif name not in record.borrowed:
            whole, _ = reference.initial[name]
            yield compare_shard(quantity, shard, whole, rms(whole))


def compare_step(record: StepRecord, reference: StepRecord) -> Iterator[Deviation]:
    """Compare a rank's loss, gradients and updates in one step with one process's."""
    step = record.step
    if record.loss is not None and reference.loss is not None:
        found = torch.tensor(record.loss, dtype=torch.float64, device="cpu")
        expected = torch.tensor(reference.loss, dtype=torch.float64, device="cpu")
        error = relative_error([(found, expected)], rms(expected))
        remark = f"it is {record.loss:.7g}, against {reference.loss:.7g}"
        yield Deviation(Quantity("loss", step=step), error, remark=remark)
    for name in record.initial:
        if name in reference.initial and (name in record.gradients or name in reference.gradients):
            yield _compare_gradient(name, record, reference)
    for name, shard in record.updates.items():
        if name in reference.updates:
            whole, _ = reference.updates[name]
            weight, _ = reference.initial[name]
            scale = max(rms(whole), _LEAST_UPDATE * rms(weight))
            yield compare_shard(Quantity("update", name, step=step), shard, whole, scale)


def _compare_gradient(name: str, record: StepRecord, reference: StepRecord) -> Deviation:
    """Compare one parameter's gradient, before and after clipping. A missing one counts as zero."""
    quantity = Quantity("gradient", name, step=record.step)
    whole, _ = _gradient_or_zeros(name, reference)
    scale = reference.gradient_scales.get(name, 0.0)
    deviation = compare_shard(quantity, _gradient_or_zeros(name, record), whole, scale)
    if name not in record.gradients:
        deviation = deviation._replace(remark="there is none")
    # Clipping takes away a difference in size, which then shows only in its factor.
    ours, theirs = record.clipped_by.get(name), reference.clipped_by.get(name)
    if not ours or not theirs or abs(theirs / ours - 1) <= 2 * deviation.error:
        return deviation
    remark = f"before clipping, it is {theirs / ours:.4g} times what it should be"
    return Deviation(quantity, abs(theirs / ours - 1), remark=remark)


def _gradient_or_zeros(name: str, record: StepRecord) -> ShardCopy:
    held, spec = record.initial[name]
    return record.gradients.get(name) or (torch.zeros_like(held), spec)


def compare_shard(
    quantity: Quantity, shard: ShardCopy, whole: torch.Tensor, scale: float
) -> Deviation:
    """Compare a rank's `shard` with its part of `whole`. The error is relative to `scale`."""
    held, spec = shard
    if spec.global_shape != tuple(whole.shape):
        remark = f"its whole shape is {spec.global_shape}, not {tuple(whole.shape)}"
        return Deviation(quantity, math.inf, remark=remark)
    pairs = [(held[piece.in_local], whole[piece.in_whole]) for piece in spec.pieces]
    return Deviation(quantity, relative_error(pairs, scale), remark=_describe_fault(pairs))


def relative_error(pairs: list[tuple[torch.Tensor, torch.Tensor]], scale: float) -> float:
    """The root mean square of the differences, over `scale`.

    Equal infinities, as in masked logits, are equal.
    """
    squares = sum(
        float(torch.where(a == b, 0, a.double() - b.double()).square().sum()) for a, b in pairs
    )
    if squares == 0:
        return 0.0
    if not scale or not math.isfinite(squares):
        return math.inf
    return math.sqrt(squares / sum(a.numel() for a, _ in pairs)) / scale


def _describe_fault(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> str:
    """A remark for the commonest faults: a NaN, or a sum where a mean belongs."""
    if not pairs or all(torch.equal(a, b) for a, b in pairs):
        return ""
    found = torch.cat([own.flatten() for own, _ in pairs]).double()
    expected = torch.cat([right.flatten() for _, right in pairs]).double()
    if not found.isfinite().all():
        if expected.isfinite().all():
            return "it is not finite"
        return "it is not finite, nor is it in one process"
    factor = float(found @ expected / (expected @ expected))  # the least-squares fit
    is_a_multiple = (found - factor * expected).norm() <= 1e-2 * found.norm()
    if is_a_multiple and abs(factor - 1) > 1e-2:
        return f"it is {factor:.4g} times what it should be"
    return ""
