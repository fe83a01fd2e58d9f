"""Trials: before its first use, each variant of a kernel must match torch on a small input."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch

from fp8._casts import (
    TILE_ROWS,
    CastConfig,
    CastKind,
    GroupTiles,
    Quantized,
    dequantize,
    difference,
    run_trial,
)
from parallel_state.rng._internal import Mask

from ..interface import GATED, CrossEntropyRows, Norm, NormInputs, RowDropout, Slots
from ..native import Backend
from . import kernels

# These sizes make several tiles, and a ragged last one. As multiples of 16, they compile into the
# same code as a model's sizes.
_ROWS = 144
_COLUMNS = 256
_RAGGED_COLUMNS = 208
_WIDE_COLUMNS = 1232
# The relative L2 error that is allowed.
_TOLERANCE = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_EXACT_KERNELS = ("quantize", "transpose", "dropout_add")
_TORCH = Backend()

_Results = tuple[Any, ...]  # tensors or None, of which the first is `Quantized` if it is cast


def config_of(cast: CastKind, device: torch.device) -> CastConfig:
    """A trial's cast of that kind. If it is grouped, one group has a tile and the other two."""
    tiles = GroupTiles(torch.tensor([0, 1, 1], device=device), 2) if cast.is_grouped else None
    size = (2,) if cast.is_grouped else ()
    scale = None
    if cast.is_delayed:
        saturating = torch.finfo(cast.dtype).max / 3.3
        scale = torch.full(size, saturating, dtype=torch.float32, device=device)
        scale.view(-1)[1:] /= 7
    return CastConfig(
        cast.dtype,
        scale=scale,
        amax=torch.zeros(size, dtype=torch.float32, device=device) if cast.records else None,
        block=cast.block,
        power_of_two=cast.power_of_two,
        microscaling=cast.microscaling,
        columnwise=cast.columnwise,
        tiles=tiles,
    )


class Trial(NamedTuple):
    """One compiled variant of a kernel.

    Attributes:
        kernel: The method of `TrialRun` that calls it, which says what the `dtypes` are.
        cast: The cast that is fused into the kernel's first result, if any.
    """

    kernel: str
    dtypes: tuple[torch.dtype, ...] = ()
    cast: CastKind | None = None
    has_beta: bool = False  # of a norm
    zero_centered: bool = False
    kind: str = "swiglu"  # of an activation
    size: int = 128  # of a head that is rotated, or a token's number of slots
    span: int = 128


@dataclass
class TrialRun:
    """One call of a trial's kernel, on random inputs that are the same in every run.

    Attributes:
        backend: The torch back end, or the module of our kernels, which has the same functions.
        overflows: Put a NaN into the first input.
    """

    trial: Trial
    backend: Backend | ModuleType
    device: torch.device
    cast: CastConfig | None = None
    overflows: bool = False

    def results(self) -> _Results:
        self._generator = torch.Generator().manual_seed(0)
        is_grouped = self.trial.cast is not None and self.trial.cast.is_grouped
        self._rows = 3 * TILE_ROWS if is_grouped else _ROWS
        return getattr(self, self.trial.kernel)(*self.trial.dtypes)

    def quantize(self, *dtypes: torch.dtype) -> _Results:
        parts = tuple(self._draw(dtype, self._rows, _RAGGED_COLUMNS) for dtype in dtypes)
        return (torch.cat(parts) if self.cast is None else self.backend.quantize(parts, self.cast),)

    def transpose(self) -> _Results:
        values = self._draw(torch.float32, self._rows, _RAGGED_COLUMNS)
        x = _TORCH.quantize(values, CastConfig(torch.float8_e4m3fn))
        return (dequantize(x if self.backend is _TORCH else kernels.column_major(x)),)

    def norm(self, of_x: torch.dtype, of_gamma: torch.dtype, of_y: torch.dtype) -> _Results:
        return self.backend.norm(self._norm_inputs(of_x, of_gamma), of_y, self.cast)

    def norm_backward(
        self, of_x: torch.dtype, of_gamma: torch.dtype, of_y: torch.dtype
    ) -> _Results:
        inputs = self._norm_inputs(of_x, of_gamma)
        y, mean, rstd = _TORCH.norm(inputs, of_y, None)
        return self.backend.norm_backward(self._draw(of_y, *y.shape), inputs, mean, rstd)

    def activation(self, dtype: torch.dtype) -> _Results:
        x = self._draw(dtype, self._rows, 2 * _RAGGED_COLUMNS)
        return (self.backend.activation(x, self.trial.kind, self.cast),)

    def activation_backward(self, dtype: torch.dtype) -> _Results:
        grad = self._draw(dtype, self._rows, _COLUMNS)
        x = self._draw(dtype, self._rows, 2 * _COLUMNS if self.trial.kind in GATED else _COLUMNS)
        return (self.backend.activation_backward(grad, x, self.trial.kind, self.cast),)

    def dropout_add(self, *dtypes: torch.dtype) -> _Results:
        x, *residual = (self._draw(one, 5, 3, _RAGGED_COLUMNS).requires_grad_() for one in dtypes)
        mask = Mask(p=0.3, key=-(3**39), first_sample=2**33, in_batch=True)
        dropout = RowDropout(mask, torch.arange(3, 18, 3, device=self.device), 20)
        y = self.backend.dropout_add(x, residual[0] if residual else None, dropout)
        return y, *torch.autograd.grad(y, [x, *residual], self._draw(y.dtype, *y.shape))

    def rotate(self, of_x: torch.dtype, of_angles: torch.dtype) -> _Results:
        x = self._draw(of_x, 7, 2, 5, self.trial.size)[:, :, 1:4].requires_grad_()
        angles = self._draw(of_angles, 7, 1, 1, self.trial.span)
        y = self.backend.rotate(x, angles.cos(), angles.sin())
        return y, *torch.autograd.grad(y, x, self._draw(y.dtype, *y.shape))

    def sum_slots(self, of_rows: torch.dtype, of_weights: torch.dtype | None = None) -> _Results:
        """Run both passes, on tokens of which one is padding."""
        tokens, top_k = 5, self.trial.size
        experts = self._draw(torch.float32, tokens, top_k)
        experts[1] = torch.inf
        slots = Slots.of(experts, (tokens - 1) * top_k)
        rows = self._draw(of_rows, len(slots.slot_of_row), _WIDE_COLUMNS)
        if of_weights is None:
            return (self.backend.sum_slots(rows, slots, None),)
        weights = self._draw(of_weights, tokens, top_k)
        y = self.backend.sum_slots(rows, slots, weights)
        grad = self._draw(of_rows, *y.shape)
        return y, *self.backend.sum_slots_backward(grad, rows, slots, weights)

    def cross_entropy(self, dtype: torch.dtype) -> _Results:
        """Run both passes, on logits that end in padding."""
        rows = 3
        words = 4800
        smoothing = 0.1
        logits = self._draw(dtype, rows, words + 16) * 3
        sums = self.backend.softmax_sums(logits[:, :words], True, lambda top: top + 1)
        target = torch.tensor([-1, 7, words - 1], device=self.device)
        grad = self._draw(torch.float32, rows)
        by_row = CrossEntropyRows(sums.top, sums.exponentials.log(), target, grad)
        return *sums, self.backend.cross_entropy_gradient(logits, words, by_row, smoothing, words)

    def _norm_inputs(self, of_x: torch.dtype, of_gamma: torch.dtype) -> NormInputs:
        x = self._draw(of_x, self._rows, _RAGGED_COLUMNS) + 0.5
        gamma = self._draw(of_gamma, _RAGGED_COLUMNS)
        beta = self._draw(of_gamma, _RAGGED_COLUMNS) if self.trial.has_beta else None
        return NormInputs(x, gamma, beta, Norm(0.1, self.trial.zero_centered))

    def _draw(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        values = torch.randn(shape, dtype=torch.float32, device="cpu", generator=self._generator)
        if self.overflows:
            values.view(-1)[-3] = torch.nan
            self.overflows = False
        return values.to(self.device, dtype)


def examples() -> list[Trial]:
    """Trials of a common variant of each kernel, and of each recipe's cast."""
    bf16 = (torch.bfloat16,)
    current = CastKind(torch.float8_e4m3fn, columnwise=True)
    delayed = current._replace(is_delayed=True, records=True)
    blocks = current._replace(block=(1, 128), power_of_two=True)
    microscaled = current._replace(block=(1, 32), microscaling=True)
    return [
        *(Trial("quantize", bf16, cast) for cast in (current, delayed, blocks, microscaled)),
        Trial("transpose"),
        Trial("norm", bf16 * 3, delayed),
        Trial("norm_backward", (torch.float32, torch.float32, torch.bfloat16)),
        Trial("activation", bf16, delayed),
        Trial("activation_backward", bf16, delayed._replace(dtype=torch.float8_e5m2)),
        Trial("dropout_add", bf16 * 2),
        Trial("rotate", (torch.bfloat16, torch.float32)),
        Trial("sum_slots", (torch.bfloat16, torch.float32), size=2),
        Trial("cross_entropy", bf16),
    ]


def check_kernels(device: torch.device) -> dict[str, str | None]:
    """Each kernel's name, with what the trials of its common variants find wrong, or None."""
    faults: dict[str, str | None] = {}
    for trial in examples():
        faults[trial.kernel] = faults.get(trial.kernel) or fault_of(trial, device)
    return faults


@torch.compiler.disable  # type: ignore[untyped-decorator]
def fault_of(trial: Trial, device: torch.device) -> str | None:
    """What is wrong with that variant of a kernel on `device`, or None."""
    return run_trial(partial(_compare, trial, device))


def _compare(trial: Trial, device: torch.device) -> str | None:
    is_exact = trial.kernel in _EXACT_KERNELS
    tolerance = 0.0 if is_exact else max(_TOLERANCE[dtype] for dtype in trial.dtypes)
    found = TrialRun(trial, kernels, device).results()
    expected = TrialRun(trial, _TORCH, device).results()
    for ours, theirs in zip(found, expected, strict=True):
        if theirs is not None and (fault := difference(ours, theirs, tolerance)):
            return fault
    if trial.cast is None:
        return None
    fault = _compare_casts(trial, trial.cast, device, overflows=False)
    return fault or _compare_casts(trial, trial.cast, device, overflows=True)


def _compare_casts(
    trial: Trial, cast: CastKind, device: torch.device, overflows: bool
) -> str | None:
    """How a fused cast differs from torch's cast of the kernel's uncast result, if at all."""
    ours = config_of(cast, device)
    theirs = config_of(cast, device)
    found: Quantized = TrialRun(trial, kernels, device, ours, overflows).results()[0]
    expected = _TORCH.quantize(
        TrialRun(trial, kernels, device, None, overflows).results()[0], theirs
    )

    def values_of(x: Quantized) -> torch.Tensor:
        if ours.tiles is not None:
            x = Quantized(x.data, ours.tiles.of_each_row(x.scale_inv), (1, x.shape[1]))
        return dequantize(x)

    pairs = [(values_of(found), values_of(expected))]
    if found.columnwise is not None:
        pairs.append((values_of(found.columnwise), values_of(expected.columnwise or expected)))
    if ours.amax is not None and theirs.amax is not None:
        pairs.append((ours.amax, theirs.amax))
    return next(filter(None, (difference(*pair, tolerance=0.0) for pair in pairs)), None)
