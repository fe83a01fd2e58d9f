"""The check before a kernel's first use: it must agree with torch's back end on a small input.

A trial describes one compiled variant of a kernel, and makes an input for it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch

from fp8._casts import CastConfig, Quantized, dequantize, difference, run_trial
from parallel_state.rng._internal import Mask

from ..interface import GATED, CrossEntropyRows, Norm
from ..native import TorchBackend
from . import kernels

# Several tiles, and a ragged last one. As multiples of 16, they compile into the code that a
# model's sizes do.
_ROWS = 144
_COLUMNS = 256
_RAGGED_COLUMNS = 208
# Of the relative L2 error.
_TOLERANCE = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_TORCH = TorchBackend()


class Cast(NamedTuple):
    """A `CastConfig` without its tensors."""

    dtype: torch.dtype
    is_delayed: bool = False
    records: bool = False
    block: tuple[int, int] | None = None
    power_of_two: bool = False
    microscaling: bool = False
    columnwise: bool = False

    @classmethod
    def of(cls, config: CastConfig | None) -> Cast | None:
        if config is None:
            return None
        return cls(
            config.dtype,
            is_delayed=config.scale is not None,
            records=config.amax is not None,
            block=config.block,
            power_of_two=config.power_of_two,
            microscaling=config.microscaling,
            columnwise=config.columnwise,
        )

    def config(self, device: torch.device) -> CastConfig:
        scale = None
        if self.is_delayed:
            saturating = torch.finfo(self.dtype).max / 3.3
            scale = torch.full((), saturating, dtype=torch.float32, device=device)
        return CastConfig(
            self.dtype,
            scale=scale,
            amax=torch.zeros((), dtype=torch.float32, device=device) if self.records else None,
            block=self.block,
            power_of_two=self.power_of_two,
            microscaling=self.microscaling,
            columnwise=self.columnwise,
        )


class Inputs:
    """Random tensors, which are the same for each instance.

    With `overflows`, the first one holds a NaN.
    """

    def __init__(self, device: torch.device, overflows: bool = False) -> None:
        self.device = device
        self._overflows = overflows
        self._generator = torch.Generator().manual_seed(0)

    def draw(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        values = torch.randn(shape, dtype=torch.float32, device="cpu", generator=self._generator)
        if self._overflows:
            values.view(-1)[-3] = torch.nan
            self._overflows = False
        return values.to(self.device, dtype)


@dataclass(frozen=True)
class Trial(ABC):
    """One variant of a kernel."""

    kernel: ClassVar[str]
    is_exact: ClassVar[bool] = False
    dtypes: tuple[torch.dtype, ...]
    cast: Cast | None = None

    @abstractmethod
    def run(self, backend: Any, inputs: Inputs, cast: CastConfig | None) -> tuple[Any, ...]:
        """The results of `backend`, which is the torch back end or our kernels.

        `cast` applies to the first.
        """


@dataclass(frozen=True)
class Quantize(Trial):
    """It has a dtype for each part of the matrix."""

    kernel = "quantize"
    is_exact = True

    def run(self, backend: Any, inputs: Inputs, cast: CastConfig | None) -> tuple[Any, ...]:
        parts = tuple(inputs.draw(dtype, _ROWS, _RAGGED_COLUMNS) for dtype in self.dtypes)
        return (torch.cat(parts) if cast is None else backend.quantize(parts, cast),)


@dataclass(frozen=True)
class Transpose(Trial):
    kernel = "transpose"
    is_exact = True

    def run(self, backend: Any, inputs: Inputs, cast: CastConfig | None) -> tuple[Any, ...]:
        x = _TORCH.quantize(
            inputs.draw(torch.float32, _ROWS, _RAGGED_COLUMNS), CastConfig(torch.float8_e4m3fn)
        )
        return (dequantize(x if backend is _TORCH else backend.column_major(x)),)


@dataclass(frozen=True)
class Normalize(Trial):
    """The dtypes are those of x, gamma and the result."""

    kernel = "norm"
    has_beta: bool = False
    zero_centered: bool = False

    def run(self, backend: Any, inputs: Inputs, cast: CastConfig | None) -> tuple[Any, ...]:
        return backend.norm(*self._arguments(inputs), self.dtypes[2], cast)

    def _arguments(
        self, inputs: Inputs
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None, Norm]:
        x = inputs.draw(self.dtypes[0], _ROWS, _RAGGED_COLUMNS) + 0.5
        gamma = inputs.draw(self.dtypes[1], _RAGGED_COLUMNS)
        beta = inputs.draw(self.dtypes[1], _RAGGED_COLUMNS) if self.has_beta else None
        return x, gamma, beta, Norm(0.1, self.zero_centered)


@dataclass(frozen=True)
class NormBackward(Normalize):
    kernel = "norm_backward"

    def run(self, backend: Any, inputs: Inputs, cast: CastConfig | None) -> tuple[Any, ...]:
        arguments = self._arguments(inputs)
        y, mean, rstd = _TORCH.norm(*arguments, self.dtypes[2], None)
        return backend.norm_backward(inputs.draw(self.dtypes[2], *y.shape), *arguments, mean, rstd)


@dataclass(frozen=True)
class Activation(Trial):
    kernel = "activation"
    kind: str = "swiglu"

    def run(self, backend: Any, inputs: Inputs, cast: CastConfig | None) -> tuple[Any, ...]:
        return (
            backend.activation(
                inputs.draw(self.dtypes[0], _ROWS, 2 * _RAGGED_COLUMNS), self.kind, cast
            ),
        )


@dataclass(frozen=True)
class ActivationBackward(Activation):
    kernel = "activation_backward"

    def run(self, backend: Any, inputs: Inputs, cast: CastConfig | None) -> tuple[Any, ...]:
        grad = inputs.draw(self.dtypes[0], _ROWS, _COLUMNS)
        x = inputs.draw(self.dtypes[0], _ROWS, 2 * _COLUMNS if self.kind in GATED else _COLUMNS)
        return (backend.activation_backward(grad, x, self.kind, cast),)


@dataclass(frozen=True)
class DropoutAdd(Trial):
    """The dtypes are those of x and, if there is one, the residual."""

    kernel = "dropout_add"
    is_exact = True

    def run(self, backend: Any, inputs: Inputs, cast: CastConfig | None) -> tuple[Any, ...]:
        x, *residual = (
            inputs.draw(dtype, 5, 3, _RAGGED_COLUMNS).requires_grad_() for dtype in self.dtypes
        )
        mask = Mask(p=0.3, key=-(3**39), first_sample=2**33, in_batch=True)
        positions = torch.arange(3, 18, 3, device=inputs.device)
        y = backend.dropout_add(x, residual[0] if residual else None, mask, positions, 20)
        return y, *torch.autograd.grad(y, [x, *residual], inputs.draw(y.dtype, *y.shape))


@dataclass(frozen=True)
class Rotate(Trial):
    """The dtypes are those of x and the angles."""

    kernel = "rotate"
    size: int = 128
    span: int = 128

    def run(self, backend: Any, inputs: Inputs, cast: CastConfig | None) -> tuple[Any, ...]:
        x = inputs.draw(self.dtypes[0], 7, 2, 5, self.size)[:, :, 1:4].requires_grad_()
        angles = inputs.draw(self.dtypes[1], 7, 1, 1, self.span)
        y = backend.rotate(x, angles.cos(), angles.sin())
        return y, *torch.autograd.grad(y, x, inputs.draw(y.dtype, *y.shape))


@dataclass(frozen=True)
class CrossEntropy(Trial):
    """Both passes, on logits that end in padding."""

    kernel = "cross_entropy"

    def run(self, backend: Any, inputs: Inputs, cast: CastConfig | None) -> tuple[Any, ...]:
        rows = 3
        words = 4800
        smoothing = 0.1
        logits = inputs.draw(self.dtypes[0], rows, words + 16) * 3
        sums = backend.softmax_sums(logits[:, :words], True, lambda top: top + 1)
        target = torch.tensor([-1, 7, words - 1], device=inputs.device)
        by_row = CrossEntropyRows(
            sums.top, sums.exponentials.log(), target, inputs.draw(torch.float32, rows)
        )
        return *sums, backend.cross_entropy_gradient(logits, words, by_row, smoothing, words)


def examples() -> list[Trial]:
    """A common variant of each kernel, and the cast of each recipe."""
    bf16 = (torch.bfloat16,)
    current = Cast(torch.float8_e4m3fn, columnwise=True)
    delayed = current._replace(is_delayed=True, records=True)
    blocks = current._replace(block=(1, 128), power_of_two=True)
    microscaled = current._replace(block=(1, 32), microscaling=True)
    return [
        *(Quantize(bf16, cast) for cast in (current, delayed, blocks, microscaled)),
        Transpose(()),
        Normalize(bf16 * 3, delayed),
        NormBackward((torch.float32, torch.float32, torch.bfloat16)),
        Activation(bf16, delayed),
        ActivationBackward(bf16, delayed._replace(dtype=torch.float8_e5m2)),
        DropoutAdd(bf16 * 2),
        Rotate((torch.bfloat16, torch.float32)),
        CrossEntropy(bf16),
    ]


def check_kernels(device: torch.device) -> dict[str, str | None]:
    """Each kernel, with what the trials of its common variants find wrong, or None."""
    faults: dict[str, str | None] = {}
    for trial in examples():
        faults[trial.kernel] = faults.get(trial.kernel) or fault_of(trial, device)
    return faults


@torch.compiler.disable  # type: ignore[untyped-decorator]
def fault_of(trial: Trial, device: torch.device) -> str | None:
    """What is wrong with that variant of a kernel on `device`, or None."""
    return run_trial(partial(_compare, trial, device))


def _compare(trial: Trial, device: torch.device) -> str | None:
    tolerance = 0.0 if trial.is_exact else max(_TOLERANCE[dtype] for dtype in trial.dtypes)
    found = trial.run(kernels, Inputs(device), None)
    expected = trial.run(_TORCH, Inputs(device), None)
    for ours, theirs in zip(found, expected, strict=True):
        if theirs is not None and (fault := difference(ours, theirs, tolerance)):
            return fault
    if trial.cast is None:
        return None
    fault = _compare_casts(trial, trial.cast, device, overflows=False)
    return fault or _compare_casts(trial, trial.cast, device, overflows=True)


def _compare_casts(trial: Trial, cast: Cast, device: torch.device, overflows: bool) -> str | None:
    """A fused cast must be exactly torch's cast of what the kernel gives without it."""
    ours = cast.config(device)
    theirs = cast.config(device)
    found: Quantized = trial.run(kernels, Inputs(device, overflows), ours)[0]
    expected = _TORCH.quantize(trial.run(kernels, Inputs(device, overflows), None)[0], theirs)
    pairs = [(dequantize(found), dequantize(expected))]
    if found.columnwise is not None:
        pairs.append((dequantize(found.columnwise), dequantize(expected.columnwise or expected)))
    if ours.amax is not None and theirs.amax is not None:
        pairs.append((ours.amax, theirs.amax))
    return next(filter(None, (difference(*pair, tolerance=0.0) for pair in pairs)), None)
