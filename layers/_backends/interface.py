"""The operands, settings and results of the kernels, which are the methods of `native.Backend`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fp8._casts import Quantized, Stack
from parallel_state.rng._internal import Mask

Operand = torch.Tensor | Quantized
Weight = Stack | Quantized
TensorFunction = Callable[[torch.Tensor], torch.Tensor]
Normed = tuple[Operand, torch.Tensor | None, torch.Tensor]  # a norm's result, mean and rstd

# Each activation's function. GELU is the tanh form, as in Transformer Engine.
GATED = {  # the result is function(first half) * second half
    "geglu": "gelu",
    "glu": "sigmoid",
    "qgeglu": "qgelu",
    "reglu": "relu",
    "sreglu": "srelu",
    "swiglu": "silu",
}
ACTIVATIONS = {name: name for name in ("gelu", "qgelu", "relu", "silu", "srelu")} | GATED
QUICK_GELU_SLOPE = 1.702  # quick GELU is x * sigmoid(slope * x)


@dataclass(frozen=True)
class Norm:
    """The settings of a LayerNorm, or of an RMSNorm if the kernel is given no beta."""

    eps: float
    zero_centered: bool  # the stored weight is gamma - 1


class NormInputs(NamedTuple):
    """What both passes of a norm take."""

    x: torch.Tensor
    gamma: torch.Tensor
    beta: torch.Tensor | None
    norm: Norm


class AttentionOptions(NamedTuple):
    """The settings of a back end's attention."""

    causal: bool  # there are then as many queries as keys
    scale: float
    dropout: float


class RowDropout(NamedTuple):
    """The dropout of the rows that are at `positions` in a whole sequence of `length`."""

    mask: Mask
    positions: torch.Tensor
    length: int


class Slots(NamedTuple):
    """How the rows that go to experts fill the slots of [tokens, top_k].

    Attributes:
        slot_of_row: Flat indices.
        row_of_slot: [tokens, top_k]. A padding token's slots have numbers past the last row.
    """

    slot_of_row: torch.Tensor
    row_of_slot: torch.Tensor

    @classmethod
    def of(cls, experts: torch.Tensor, rows: int) -> "Slots":
        """The first `rows` slots in order of their [tokens, top_k] `experts`."""
        order = experts.flatten().argsort(stable=True)
        numbers = torch.arange(len(order), device=order.device)
        inverse = torch.empty_like(order).scatter_(0, order, numbers)
        return cls(order[:rows], inverse.view(experts.shape))


class SoftmaxSums(NamedTuple):
    """Each row's largest logit, and sums over this rank's columns after it is subtracted."""

    top: torch.Tensor
    exponentials: torch.Tensor
    logits: torch.Tensor | None


class CrossEntropyRows(NamedTuple):
    """The values, one for each row of logits, that the cross entropy's gradient needs."""

    top: torch.Tensor  # the largest logit, by which all are shifted
    log_total: torch.Tensor  # of the shifted exponentials, over the whole vocabulary
    target: torch.Tensor  # the target's column, which is out of range if another rank has it
    grad: torch.Tensor  # of the row's loss


def data_of(x: Operand) -> torch.Tensor:
    """The tensor that holds the operand's elements: `x` itself, unless it is in FP8."""
    return x.data if isinstance(x, Quantized) else x


def with_data(x: Operand, data: torch.Tensor) -> Operand:
    """An operand of other elements, with the scales of `x` if it is in FP8."""
    return Quantized(data, x.scale_inv, x.block) if isinstance(x, Quantized) else data


def as_quantized(x: Operand) -> Quantized:
    """`x`, which must be in FP8: a kernel has cast it, or its product's other operand is."""
    if not isinstance(x, Quantized):
        raise TypeError(f"Expected a matrix in FP8 with its scales, not a tensor of {x.dtype}.")
    return x
