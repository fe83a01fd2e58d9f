"""Measuring one rank's trace against the trace of one process."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..._modules import Layer
from .activations import Pair, align, joined
from .trace import Point, Record, Shard, Trace

# By the coarsest dtype in use: the relative error that another order of additions explains.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_FP8_TOLERANCE = 0.3  # scales picked per shard gave errors of 0.11
_FP8_NOISE = 0.05  # of a module's largest gradient
_LEAST_UPDATE = 1e-3  # of its weight, whose last bit would be a large part of a smaller update


class Subject(NamedTuple):
    """One thing to compare."""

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


class Finding(NamedTuple):
    """How one rank's part of a subject compares."""

    subject: Subject
    error: float  # relative to the whole tensor in one process
    # Otherwise a difference may be our wrong guess at which part the rank holds.
    is_certain: bool = True
    remark: str = ""


def subjects_of(references: list[Trace]) -> list[Subject]:
    """Everything that one process computed in its steps, in order."""
    subjects = [Subject("initial value", name) for name in references[0].initial]
    for step, reference in enumerate(references):
        backward = dict.fromkeys([*reference.finished, *reversed(reference.initial)])
        subjects += [
            *(Subject(*point, step) for point in reference.activations),
            Subject("loss", step=step),
            *(Subject("gradient", name, step=step) for name in backward),
            *(Subject("update", name, step=step) for name in reference.updates),
        ]
    return subjects


def coarsest_dtype(reference: Record) -> torch.dtype:
    dtypes = reference.dtypes & _TOLERANCES.keys()
    return max(dtypes, key=_TOLERANCES.__getitem__, default=torch.float32)


def default_tolerance(reference: Record) -> float:
    return _FP8_TOLERANCE if reference.in_fp8 else _TOLERANCES[coarsest_dtype(reference)]


def compare(traces: list[Trace], references: list[Trace]) -> Iterator[Finding]:
    """What this rank held in each step, against one process."""
    yield from compare_initial_values(traces[0], references[0])
    for step, pair in enumerate(zip(traces, references, strict=True)):
        for part in (_compare_activations, _compare_loss, compare_gradients, compare_updates):
            for finding in part(*pair):
                yield finding._replace(subject=finding.subject._replace(step=step))


def compare_initial_values(trace: Record, reference: Record) -> Iterator[Finding]:
    for name, shard in trace.initial.items():
        subject = Subject("initial value", name)
        if name not in reference.initial:
            yield Finding(subject, math.inf, remark="one process has no such parameter")
        elif name not in trace.borrowed:
            whole, _ = reference.initial[name]
            yield compare_shard(subject, shard, whole, _rms(whole))


def _compare_loss(trace: Trace, reference: Trace) -> Iterator[Finding]:
    if trace.loss is not None and reference.loss is not None:
        found = torch.tensor(trace.loss, dtype=torch.float64, device="cpu")
        expected = torch.tensor(reference.loss, dtype=torch.float64, device="cpu")
        remark = f"it is {trace.loss:.7g}, against {reference.loss:.7g}"
        yield Finding(Subject("loss"), _error([(found, expected)], _rms(expected)), remark=remark)


def compare_updates(trace: Record, reference: Record) -> Iterator[Finding]:
    for name, shard in trace.updates.items():
        if name in reference.updates:
            whole, _ = reference.updates[name]
            weight, _ = reference.initial[name]
            scale = max(_rms(whole), _LEAST_UPDATE * _rms(weight))
            yield compare_shard(Subject("update", name), shard, whole, scale)


def compare_gradients(trace: Record, reference: Record) -> Iterator[Finding]:
    """A missing gradient counts as zero."""
    scales = gradient_scales(reference)
    for name, (held, spec) in trace.initial.items():
        has_gradient = name in trace.gradients or name in reference.gradients
        if name not in reference.initial or not has_gradient:
            continue
        if name in reference.gradients:
            whole, _ = reference.gradients[name]
        else:
            whole = torch.zeros_like(reference.initial[name][0])
        shard = trace.gradients.get(name, (torch.zeros_like(held), spec))
        finding = compare_shard(Subject("gradient", name), shard, whole, scales.get(name, 0.0))
        if name not in trace.gradients:
            finding = finding._replace(remark="there is none")
        yield finding


def _compare_activations(trace: Trace, reference: Trace) -> Iterator[Finding]:
    coordinates = trace.index.coordinates
    for point, microbatches in trace.activations.items():
        if point not in reference.activations or not _is_same_module(point, trace, reference):
            continue
        side, name, _ = point
        module = trace.modules[name]
        found = joined(microbatches)
        whole = joined(reference.activations[point])
        if found is None or whole is None:
            continue
        pair = align(found, whole, coordinates, source=module if side == "output" else None)
        if pair is not None:
            # Another module may well return a partial sum, or its features in an order of its own.
            is_known = side == "output" and (isinstance(module, Layer) or not name)
            yield Finding(
                Subject(*point), _activation_error(pair, whole), pair.is_certain and is_known
            )


def _is_same_module(point: Point, trace: Trace, reference: Trace) -> bool:
    """Whether the module sees here what the one of its name sees in one process."""
    _, name, _ = point
    module = trace.modules[name]
    if isinstance(module, Layer) and module._config.axis == "etp":
        return False  # a router decides which tokens an expert gets, and in which order
    if not name or trace.index.coordinates.sizes["pp"] == 1:
        return True
    # Each stage may have a container of this name, with only its own layers in it.
    return len(list(module.parameters())) == len(list(reference.modules[name].parameters()))


def _activation_error(pair: Pair, whole: torch.Tensor) -> float:
    if whole.is_floating_point():
        return _error([(pair.found, pair.expected)], _rms(whole))
    return 0.0 if torch.equal(pair.found, pair.expected) else math.inf


def compare_shard(subject: Subject, shard: Shard, whole: torch.Tensor, scale: float) -> Finding:
    held, spec = shard
    if spec.global_shape != tuple(whole.shape):
        return Finding(
            subject,
            math.inf,
            remark=f"its whole shape is {spec.global_shape}, not {tuple(whole.shape)}",
        )
    pairs = [(held[piece.in_local], whole[piece.in_whole]) for piece in spec.pieces]
    return Finding(subject, _error(pairs, scale), remark=_multiple(pairs))


def gradient_scales(reference: Record) -> dict[str, float]:
    """What each gradient's error is measured against: its size, unless that is rounding error.

    A key bias, for one, has a true gradient of zero. Such a gradient borrows the size of its
    module's largest, and one whose terms nearly cancel borrows a little of it.
    """
    sizes = {name: _rms(grad) for name, (grad, _) in reference.gradients.items()}
    largest: dict[str, float] = defaultdict(float)
    for name, size in sizes.items():
        largest[name.rpartition(".")[0]] = max(largest[name.rpartition(".")[0]], size)
    noise = _FP8_NOISE
    if not reference.in_fp8:
        noise = min(1e-2, 1e3 * torch.finfo(coarsest_dtype(reference)).eps)
    scales = {}
    for name, size in sizes.items():
        around = largest[name.rpartition(".")[0]]
        scales[name] = max(size, around / 100) if size > noise * around else around
    return scales


def _error(pairs: list[tuple[torch.Tensor, torch.Tensor]], scale: float) -> float:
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


def _rms(x: torch.Tensor) -> float:
    return math.sqrt(float(x.double().nan_to_num(0, 0, 0).square().sum()) / max(1, x.numel()))


def _multiple(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> str:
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
