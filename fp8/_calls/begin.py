"""Choosing a forward pass's FP8 casts: by this thread's region, or as the first run chose them."""

import torch

from parallel_state import StateError, _torch_private
from parallel_state._recomputation import replayable

from .._autocast import thread
from .._delayed import Fp8Meta
from .._recipes import DelayedScaling
from .compiled import CompiledDelayedCall
from .delayed import DelayedCall
from .stateless import Fp8Call

# The compiler drops an op that has no result, unless it claims to write to a tensor such as this.
_NEVER_DROPPED = torch.zeros(1, device="cpu")


def begin_call(meta: Fp8Meta, training: bool, x: torch.Tensor) -> Fp8Call | None:
    """Choose the casts for a layer's forward pass on `x`. None means high precision."""
    if torch.compiler.is_compiling():
        return _begin_in_graph(meta, training, x)
    # Only a recomputation reads the scales after this forward pass, when they may have moved.
    return _begin(meta, training, x, copy_scales=_torch_private.may_be_checkpointed())


def _begin(meta: Fp8Meta, training: bool, x: torch.Tensor, copy_scales: bool) -> Fp8Call | None:
    region = thread.region
    scope = thread.scope

    def first_run() -> Fp8Call | None:
        if region is None:
            return None
        meta.used = True
        if not isinstance(region.recipe, DelayedScaling):
            return Fp8Call(meta, region.recipe)
        if scope is None:
            raise StateError(
                "A recomputation ran an FP8 layer that its first run did not. Make the two alike."
            )
        call = DelayedCall(
            meta, region, scope, training=training, has_tokens=x.numel() > 0, device=x.device
        )
        if copy_scales:
            call.forward_scales = call.forward_scales.clone()
        return call

    call, replayed = replayable(meta, first_run, matters=meta.used)
    return call.replayed() if call is not None and replayed else call


def _begin_in_graph(meta: Fp8Meta, training: bool, x: torch.Tensor) -> Fp8Call | None:
    region = thread.region
    if region is None:
        if meta.used:
            _refuse_recompute_outside_region(_NEVER_DROPPED)
        return None
    if not isinstance(region.recipe, DelayedScaling):
        meta.used = True
        return Fp8Call(meta, region.recipe)
    if meta.manager is not None and region.casts:
        return CompiledDelayedCall(meta, region, training, x)
    # Without a manager, scales are updated at the end of the region and of the backward pass,
    # which no graph sees.
    _torch_private.break_graph(
        "Delayed scaling compiles into one graph only with an fp8.Fp8Manager."
    )
    return torch.compiler.disable(_begin)(meta, training, x, copy_scales=True)


@torch.library.custom_op("parallel_state::refuse_recompute_outside_region", mutates_args=("token",))
def _refuse_recompute_outside_region(token: torch.Tensor) -> None:
    """Raise in a recomputation, where a compiled layer cannot tell if it first ran in FP8."""
    if _torch_private.backward_pass_id() is not None and not thread.reentered:
        raise StateError(
            "A compiled layer that has run in FP8 is being recomputed outside its autocast region, "
            "so its gradients could be wrong. Recompute it with layers.checkpoint(), which enters "
            "the region again."
        )
