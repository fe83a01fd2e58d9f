"""What differs between torch's releases, and every use of its private interfaces."""

import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import FunctionCtx
from torch.nn.parallel import DistributedDataParallel

from ._checks import major_and_minor
from ._errors import StateError

OLDEST_TESTED = (2, 11)
NEWEST_TESTED = (2, 16)

# Later releases renamed these two, and warn about the old names.
_ALL_GATHER = (
    "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
)
_REDUCE_SCATTER = (
    "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"
)

_CAUSAL_FROM_BOTTOM_RIGHT = 2
_OLDEST_SUSPENDABLE_NCCL = (2, 29, 7)
# Where `torch.compile` and `checkpoint_wrapper` keep the module that they wrap.
_WRAPPED_KEYS = ("_orig_mod", "_checkpoint_wrapped_module")


def why_untested(version: str) -> str | None:
    """A sentence about a torch `version` that the tests do not cover, or None if they do."""
    release = major_and_minor(version)
    if release < OLDEST_TESTED:
        fix = "Upgrade it."
    elif release > NEWEST_TESTED:
        fix = "Check your layout on it with `parallel-state verify`."
    else:
        return None
    tested = " to ".join(f"{major}.{minor}" for major, minor in (OLDEST_TESTED, NEWEST_TESTED))
    return f"torch {version} is untested: this release is tested on {tested}. {fix}"


def all_gather(
    whole: torch.Tensor, part: torch.Tensor, group: dist.ProcessGroup, async_op: bool
) -> Any:
    """Join the ranks' parts along the first dimension of `whole`.

    With `async_op`, gives the work to wait for.
    """
    work = getattr(dist, _ALL_GATHER)(whole, part, group=group, async_op=async_op)
    return work if async_op else None  # some compilers give a tensor


def reduce_scatter(
    part: torch.Tensor, whole: torch.Tensor, group: dist.ProcessGroup, async_op: bool
) -> Any:
    """Sum `whole` over the ranks, and leave this rank's rows in `part`."""
    work = getattr(dist, _REDUCE_SCATTER)(part, whole, group=group, async_op=async_op)
    return work if async_op else None


def function_result(result: torch.Tensor) -> torch.Tensor:
    """What the forward pass of an autograd function must return in place of `result`.

    Compiled by torch 2.11, a function whose last operation returns its own argument, as an in-place
    one or a `.to` with nothing to do does, silently gives zero gradients. A new tensor on the same
    memory avoids that.
    """
    return result.view_as(result) if torch.compiler.is_compiling() else result


def break_graph(reason: str) -> None:
    """End the graph that is being compiled. Under `fullgraph=True`, the error gives `reason`."""
    torch._dynamo.graph_break(msg=reason)


def replicate(module: nn.Module, **options: Any) -> DistributedDataParallel:
    """A DDP wrapper that makes the ranks' buffers equal once, not before each forward pass."""
    if "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters:
        return DistributedDataParallel(module, forward_sync_buffers=False, **options)
    wrapper = DistributedDataParallel(module, broadcast_buffers=True, **options)
    wrapper.broadcast_buffers = False
    return wrapper


def skip_shape_checks(stage: Any) -> None:
    """Keep a stage of torch 2.11 from checking the model's ends against our placeholder."""
    for check in ("_validate_fwd_input", "_validate_fwd_outputs"):
        if hasattr(stage, check):
            setattr(stage, check, lambda *_: None)


def allows_tf32() -> bool:
    """Whether float32 products on a GPU may round their operands.

    `get_float32_matmul_precision` raises once this newer setting has been used, while this one
    shows both.
    """
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def group_counter() -> int | None:
    """The number from which torch will name its next group, or None if this torch hides it."""
    count = getattr(getattr(dist.distributed_c10d, "_world", None), "group_count", None)
    return count if isinstance(count, int) else None


def set_group_counter(count: int) -> None:
    dist.distributed_c10d._world.group_count = count


def forget_device_meshes() -> None:
    """Clear DTensor's caches.

    A new mesh compares equal to a dead one, and would be served its groups.
    """
    if "torch.distributed.tensor" in sys.modules:
        from torch.distributed.tensor import debug

        getattr(debug, "_clear_sharding_prop_cache", lambda: None)()


def scaled_mm() -> Callable[..., torch.Tensor] | None:
    """The FP8 matrix product, if this torch has it."""
    return getattr(torch, "_scaled_mm", None)


class BlockScaled(NamedTuple):
    """A matrix whose rows are summed, as `F.scaled_mm` takes it."""

    data: torch.Tensor
    scales: torch.Tensor
    scaling: F.ScalingType
    swizzle: F.SwizzleType


def block_scaled_mm(a: BlockScaled, b: BlockScaled, dtype: torch.dtype) -> torch.Tensor:
    """`a @ b.T`.

    Torch 2.11 cannot compile `F.scaled_mm`, so a graph gets the operation behind it.
    """
    if torch.compiler.is_compiling():
        a_scales = [a.scales], [a.scaling.value], [a.swizzle.value]
        b_scales = [b.scales], [b.scaling.value], [b.swizzle.value]
        return torch.ops.aten._scaled_mm_v2(a.data, b.data.t(), *a_scales, *b_scales, None, dtype)
    return F.scaled_mm(
        a.data,
        b.data.t(),
        scale_a=a.scales,
        scale_recipe_a=a.scaling,
        swizzle_a=a.swizzle,
        scale_b=b.scales,
        scale_recipe_b=b.scaling,
        swizzle_b=b.swizzle,
        output_dtype=dtype,
    )


def has_fused_rms_norm(x: torch.Tensor) -> bool:
    """Whether `fused_rms_norm` takes the matrix `x`.

    A compiler does better with the plain formula.
    """
    is_there = hasattr(torch.ops.aten, "_fused_rms_norm_backward")
    return (
        is_there
        and x.device.type in ("cuda", "meta")
        and not torch.compiler.is_compiling()
        and x.numel() > 0
    )


def fused_rms_norm(
    x: torch.Tensor, gamma: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """`F.rms_norm` of a matrix, with the reciprocal deviations that its backward pass needs."""
    return torch.ops.aten._fused_rms_norm(x, gamma.shape, gamma, eps)


def fused_rms_norm_backward(
    grad: torch.Tensor, x: torch.Tensor, gamma: torch.Tensor, rstd: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The gradients of x and gamma."""
    return torch.ops.aten._fused_rms_norm_backward(grad, x, gamma.shape, rstd, gamma, [True, True])


def flash_attention_lower_right(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, dropout: float
) -> torch.Tensor | None:
    """Causal attention whose queries are the last positions, or None if FlashAttention can't.

    This and the next call what `torch.nn.attention.bias.causal_lower_right` calls. That mask itself
    allocates a value for every score, and cannot be made inside a compiled graph or a selective
    checkpoint.
    """
    if q.is_cpu or q.shape[3] % 8:
        return None
    if not torch.backends.cuda.can_use_flash_attention(_sdpa_params(q, k, v, dropout)):
        return None
    return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, dropout, is_causal=True)[0]


def efficient_attention_lower_right(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, dropout: float
) -> torch.Tensor | None:
    """The same from the memory-efficient kernel, which takes float32 too, but no grouped heads."""
    if q.is_cpu:
        return None
    if not torch.backends.cuda.can_use_efficient_attention(_sdpa_params(q, k, v, dropout)):
        return None
    results = torch.ops.aten._efficient_attention_forward(
        *(x.transpose(1, 2) for x in (q, k, v)),
        bias=None,
        cu_seqlens_q=None,
        cu_seqlens_k=None,
        max_seqlen_q=None,
        max_seqlen_k=None,
        dropout_p=dropout,
        custom_mask_type=_CAUSAL_FROM_BOTTOM_RIGHT,
        compute_log_sumexp=torch.is_grad_enabled(),
    )
    return results[0].transpose(1, 2)


def _sdpa_params(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, dropout: float) -> Any:
    return torch.backends.cuda.SDPAParams(q, k, v, None, dropout, False, k.shape[1] != q.shape[1])


def are_plain_tensors(*tensors: torch.Tensor) -> bool:
    """Whether a kernel may use these as bare memory, unseen by subclasses and tracers."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active() or _is_traced():
        return False
    if torch.autograd.forward_ad._current_level >= 0:  # they may have tangents
        return False
    return all(type(tensor) in (torch.Tensor, nn.Parameter) for tensor in tensors)


def _is_traced() -> bool:
    if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None:
        return True
    # Slow to import, and needed to trace.
    make_fx = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return make_fx is not None and make_fx.get_proxy_mode() is not None


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """Fail if `condition` is false, without waiting for the device."""
    torch._assert_async(condition, message)


def backward_pass_id() -> int | None:
    """Identifies the backward pass that this thread is running, if it is running one."""
    task = torch._C._current_graph_task_id()
    return None if task == -1 else task


def wanted_gradients(ctx: Any) -> list[bool]:
    """For each tensor that an autograd function took, whether this pass will use its gradient.

    Unlike `ctx.needs_input_grad`, it follows the `inputs` of `backward` and of
    `torch.autograd.grad`.
    """

    def will_run(node: Any) -> bool:
        try:
            return node is not None and torch._C._will_engine_execute_node(node)
        except RuntimeError:  # its answer for a leaf that `torch.autograd.grad` was asked about
            return True

    return [will_run(node) for node, _ in ctx.next_functions]


def after_backward_pass(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward pass ends."""
    engine = getattr(torch.autograd.Variable, "_execution_engine", None)
    if engine is None:
        raise StateError(
            f"torch {torch.__version__} has no end-of-backward hook. Use an fp8.Fp8Manager."
        )
    engine.queue_callback(callback)


def inside_autograd_function() -> bool:
    """Whether gradients are off because an autograd function runs, not because of `no_grad`."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def may_be_checkpointed() -> bool:
    """A quick test that is false when no activation checkpoint of any kind can be running."""
    hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    return (
        hooks is None
        or hooks(True) is not None
        or inside_autograd_function()
        or backward_pass_id() is not None
    )


def running_checkpoints() -> list[tuple[Any, bool]]:
    """Torch's checkpoints that this thread is inside, outermost first.

    Each is an object that lives as long as the checkpoint, and whether it is recomputing. Torch
    has no hook for this, so they are found on the Python stack.
    """
    found = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        checkpoint = _reentrant_checkpoint(frame) or _non_reentrant_checkpoint(frame)
        if checkpoint is not None:
            found.append(checkpoint)
        frame = frame.f_back
    return found[::-1]


def _reentrant_checkpoint(frame: FrameType) -> tuple[Any, bool] | None:
    """It is an autograd function, as Megatron's and DeepSpeed's are, and known by its context."""
    code = frame.f_code
    if code.co_name not in ("forward", "backward") or not code.co_argcount:
        return None
    first_argument = code.co_varnames[0]
    if first_argument == "self":  # a module; reading a frame's locals is slow
        return None
    ctx = frame.f_locals.get(first_argument)
    return (ctx, code.co_name == "backward") if isinstance(ctx, FunctionCtx) else None


def _non_reentrant_checkpoint(frame: FrameType) -> tuple[Any, bool] | None:
    """It is known by its `_CheckpointFrame`, which a paused generator holds in the first run."""
    if frame.f_globals.get("__name__") != "torch.utils.checkpoint":
        return None
    if frame.f_code.co_name == "unpack_hook" and "frame" in frame.f_locals:
        return frame.f_locals["frame"], True
    paused = getattr(frame.f_locals.get("gen"), "gi_frame", None)
    if paused is not None and "new_frame" in paused.f_locals:
        return paused.f_locals["new_frame"], False
    return None


def in_selective_checkpoint() -> bool:
    """Whether torch is pairing each operation of a forward pass with one of its recomputation."""
    if not torch._C._len_torch_dispatch_stack():
        return False
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    return any(type(mode).__module__ == "torch.utils.checkpoint" for mode in modes)


def writes_to(tensor: torch.Tensor) -> int:
    """How often `tensor` has been changed in place. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that `tensor` is a view of."""
    return tensor._base


def norms(tensors: list[torch.Tensor], dtype: torch.dtype) -> Sequence[torch.Tensor]:
    """Each tensor's 2-norm, computed in `dtype`. A GPU does many in one kernel."""
    return torch._foreach_norm(tensors, 2, dtype=dtype)


def scale_(tensors: list[torch.Tensor], factor: torch.Tensor) -> None:
    """Multiply each tensor by the scalar `factor`. A GPU does many in one kernel."""
    torch._foreach_mul_(tensors, factor)


def gradient_hooks(tensor: torch.Tensor) -> list[Callable[..., Any]]:
    """What `register_hook` has put on `tensor`."""
    return list((tensor._backward_hooks or {}).values())


def reconnect_gradient_hooks(tensor: torch.Tensor) -> None:
    """After `swap_tensors`, a tensor still lists its hooks, but autograd has lost them."""
    if tensor._backward_hooks is not None:
        tensor._backward_hooks = tensor._backward_hooks


def hide_from_ddp(module: nn.Module, parameter_names: list[str]) -> None:
    """Have a DDP wrapper of `module` neither broadcast nor reduce these parameters."""
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, parameter_names)


def live_groups() -> list[dist.ProcessGroup]:
    """Every process group that this rank holds, oldest first; none if this torch hides them."""
    return list(getattr(getattr(dist.distributed_c10d, "_world", None), "pg_names", ()))


def set_options_timeout(options: Any, timeout: object) -> None:
    """Torch warns unless a back end's options hold the timeout that its group is made with."""
    if hasattr(options, "_timeout"):
        options._timeout = timeout


def suspendable_backend(group: dist.ProcessGroup) -> Any:
    """The NCCL back end of `group`, if both torch and NCCL can free its memory in place."""
    if "nccl" not in dist.get_backend_config(group) or not hasattr(group, "_get_backend"):
        return None
    backend: Any = group._get_backend(torch.device("cuda"))
    if not hasattr(backend, "suspend") or not hasattr(backend, "get_runtime_nccl_version"):
        return None
    version = min(backend.get_build_nccl_version(), backend.get_runtime_nccl_version())
    return backend if version >= _OLDEST_SUSPENDABLE_NCCL else None


def reshape_result(temporary: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Reshape a tensor that nothing else holds, without marking the result as a view.

    An in-place operation on a view would drop the hook by which FSDP2 gathers weights for the
    backward pass.
    """
    return torch.ops.aten._unsafe_view.default(temporary, shape)


def parameters_of(module: nn.Module) -> dict[str, Any]:
    """The module's own parameters by name, as it stores them: some may be None, or the same."""
    return module._parameters


def tensors_of(module: nn.Module) -> dict[str, Any]:
    """The same, with the module's own buffers that belong in its state dict."""
    if not module._buffers:
        return module._parameters
    transient = module._non_persistent_buffers_set
    buffers = {name: buffer for name, buffer in module._buffers.items() if name not in transient}
    return {**module._parameters, **buffers}


def children_of(module: nn.Module) -> dict[str, Any]:
    """The module's children by name. Unlike `named_children`, it keeps repeats and None."""
    return module._modules


def fsdp_units(modules: Iterable[nn.Module]) -> list[Any]:
    """Those that `fully_shard` was called on."""
    fsdp = sys.modules.get("torch.distributed.fsdp")  # slow to import, and needed to shard
    if fsdp is None:
        return []
    return [module for module in modules if isinstance(module, fsdp.FSDPModule)]


def wrapped_key(module: nn.Module) -> str | None:
    """If `module` is one of torch's wrappers, the name of the child that it wraps."""
    if isinstance(module, DistributedDataParallel):
        return "module"
    for key in _WRAPPED_KEYS:
        if key in module._modules:
            return key
    return None


def store_parameters_in(module: nn.Module, table: dict[str, Any]) -> None:
    """Have the module keep its parameters in `table`, which so sees every replacement."""
    table.update(module._parameters)
    module._parameters = table


def convert(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """What `to`, `to_empty` and their kin do to a module, as its class defines it."""
    return type(module)._apply(module, *args, **kwargs)


def override_convert(module: nn.Module, method: Callable[..., Any]) -> None:
    """Have `to`, `to_empty` and their kin call `method` for this one module."""
    vars(module)["_apply"] = method


class ObservantModule(nn.Module):
    """A module with a method for each event that torch reports only to private ones."""

    def _converting(self) -> AbstractContextManager[None]:
        """Surrounds `to`, `to_empty` and their kin."""
        return nullcontext()

    def _loading(self, state: dict[str, Any], prefix: str) -> AbstractContextManager[None]:
        """Surrounds the load of the module's own tensors. It may take keys out of `state`."""
        return nullcontext()

    def _other_state(self) -> dict[str, torch.Tensor]:
        """What the state dict holds beside parameters and buffers."""
        return {}

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        with self._converting():
            return super()._apply(fn, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        with self._loading(state_dict, prefix):
            super()._load_from_state_dict(state_dict, prefix, *args)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key, tensor in self._other_state().items():
            destination[prefix + key] = tensor
