"""`StepRecord`: copies of one training step's tensors, and the rounding that they may show."""

import functools
import math
from collections import defaultdict
from dataclasses import dataclass, field

import torch

from parallel_state import ShardSpec, _torch_private
from parallel_state._sharding import localize

# By the coarsest dtype in use: the relative error that another order of additions explains.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_FP8_TOLERANCE = 0.3  # scales picked per shard gave errors of 0.11
_FP8_NOISE = 0.05  # of a module's largest gradient

ShardCopy = tuple[torch.Tensor, ShardSpec]  # a rank's elements on the CPU, and their place
# "input" or "output", the module's name, and which of its calls in a microbatch.
ActivationKey = tuple[str, str, int]


@dataclass(kw_only=True)
class StepRecord:
    """What one rank has held and computed in one step. Parameters go by their names.

    Attributes:
        borrowed: Later stages' copies of tied weights. Training starts from the first stage's.
        activations: Modules' inputs and outputs, for each microbatch.
        gradient_order: The parameters, in the order in which their gradients were finished.
        clipped_by: The factor by which clipping has multiplied each gradient, where it was seen.
        dtypes: All that the step has computed in.
    """

    step: int
    initial: dict[str, ShardCopy] = field(default_factory=dict)
    borrowed: set[str] = field(default_factory=set)
    activations: dict[ActivationKey, list[torch.Tensor]] = field(default_factory=dict)
    loss: float | None = None
    gradients: dict[str, ShardCopy] = field(default_factory=dict)
    gradient_order: dict[str, None] = field(default_factory=dict)
    clipped_by: dict[str, float | None] = field(default_factory=dict)
    updates: dict[str, ShardCopy] = field(default_factory=dict)
    dtypes: set[torch.dtype] = field(default_factory=set)
    in_fp8: bool = False

    @property
    def default_tolerance(self) -> float:
        return _FP8_TOLERANCE if self.in_fp8 else _TOLERANCES[self._coarsest_dtype]

    @functools.cached_property
    def gradient_scales(self) -> dict[str, float]:
        """What each gradient's error is measured against: its size, unless that is rounding error.

        A key bias, for one, has a true gradient of zero. Such a gradient borrows the size of its
        module's largest, and one whose terms nearly cancel borrows a little of it.
        """
        sizes = {name: rms(grad) for name, (grad, _) in self.gradients.items()}
        largest: dict[str, float] = defaultdict(float)
        for name, size in sizes.items():
            largest[name.rpartition(".")[0]] = max(largest[name.rpartition(".")[0]], size)
        noise = _FP8_NOISE
        if not self.in_fp8:
            noise = min(1e-2, 1e3 * torch.finfo(self._coarsest_dtype).eps)
        scales = {}
        for name, size in sizes.items():
            around = largest[name.rpartition(".")[0]]
            scales[name] = max(size, around / 100) if size > noise * around else around
        return scales

    @property
    def _coarsest_dtype(self) -> torch.dtype:
        dtypes = self.dtypes & _TOLERANCES.keys()
        return max(dtypes, key=_TOLERANCES.__getitem__, default=torch.float32)


def rms(x: torch.Tensor) -> float:
    """The root mean square of `x`, in which elements that are not finite count as zero."""
    return math.sqrt(float(x.double().nan_to_num(0, 0, 0).square().sum()) / max(1, x.numel()))


def with_tf32(dtypes: set[torch.dtype], *, on_gpu: bool) -> set[torch.dtype]:
    """`dtypes`, and float16 if products are computed in TF32, which has its ten bits."""
    in_tf32 = on_gpu and torch.float32 in dtypes and _torch_private.allows_tf32()
    return dtypes | {torch.float16} if in_tf32 else dtypes


def first_of(values: object) -> object:
    """The first of a module's inputs or outputs, whether it has one or several."""
    return values[0] if isinstance(values, tuple | list) and values else values


def copy_of(tensor: torch.Tensor, spec: ShardSpec) -> ShardCopy:
    """This rank's elements on the CPU. A sparse gradient is made dense, so it can be sliced."""
    held, spec = localize(tensor, spec)
    return held.to("cpu", copy=True).to_dense(), spec


def update_since(before: ShardCopy, parameter: torch.Tensor, spec: ShardSpec) -> ShardCopy:
    after, spec = copy_of(parameter, spec)
    return after.double() - before[0].double(), spec


def overwrite_gradient(grad: torch.Tensor | None, spec: ShardSpec, reference: ShardCopy) -> None:
    """Fill `grad` with this rank's part of one process's gradient, for the optimiser to step on.

    The rank's own differs by its rounding, which Adam and Muon would magnify until it hid a fault.
    """
    whole, _ = reference
    if grad is None or grad.is_sparse:
        return
    held, spec = localize(grad, spec)
    if spec.global_shape == whole.shape:  # otherwise the comparison says so
        for piece in spec.pieces:
            held[piece.in_local].copy_(whole[piece.in_whole])
