"""Choosing a forward pass's FP8 casts: by this thread's region, or as the first run chose them."""

from collections.abc import Sequence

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
    return _begin(meta, training, x, may_recompute=_torch_private.may_be_checkpointed())


def begin_calls(
    metas: Sequence[Fp8Meta], rows: Sequence[int], training: bool, device: torch.device
) -> list[Fp8Call] | None:
    """`begin_call` for several experts, which have so many `rows` each. It is never compiled."""
    return _begin_each(metas, rows, training, device, _torch_private.may_be_checkpointed())


def _begin(meta: Fp8Meta, training: bool, x: torch.Tensor, may_recompute: bool) -> Fp8Call | None:
    if thread.region is None and not may_recompute:
        return None
    calls = _begin_each((meta,), (x.numel(),), training, x.device, may_recompute)
    return None if calls is None else calls[0]


def _begin_each(
    metas: Sequence[Fp8Meta],
    sizes: Sequence[int],
    training: bool,
    device: torch.device,
    may_recompute: bool,
) -> list[Fp8Call] | None:
    region = thread.region
    scope = thread.scope

    def first_run() -> list[Fp8Call] | None:
        if region is None:
            return None
        for meta in metas:
            meta.used = True
        if not isinstance(region.recipe, DelayedScaling):
            return [Fp8Call(meta, region.recipe) for meta in metas]
        if scope is None:
            raise StateError(
                "A recomputation ran an FP8 layer that its first run did not. Make the two alike."
            )
        calls = [
            DelayedCall(meta, region, scope, training=training, has_tokens=size > 0, device=device)
            for meta, size in zip(metas, sizes, strict=True)
        ]
        if may_recompute:  # by then the scales may have moved
            copies = torch.stack([meta["scaling_fwd"].scale for meta in metas])
            for call, scales in zip(calls, copies.unbind(), strict=True):
                call.forward_scales = scales.unbind()
        return list(calls)

    if not may_recompute:
        return first_run()
    calls, replayed = replayable(metas[0], first_run, matters=metas[0].used)
    return [call.replayed() for call in calls] if calls is not None and replayed else calls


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
    return torch.compiler.disable(_begin)(meta, training, x, may_recompute=True)


@torch.library.custom_op("parallel_state::refuse_recompute_outside_region", mutates_args=("token",))
def _refuse_recompute_outside_region(token: torch.Tensor) -> None:
    """Raise in a recomputation, where a compiled layer cannot tell if it first ran in FP8."""
    if _torch_private.backward_pass_id() is not None and not thread.reentered:
        raise StateError(
            "A compiled layer that has run in FP8 is being recomputed outside its autocast region, "
            "so its gradients could be wrong. Recompute it with layers.checkpoint(), which enters "
            "the region again."
        )
