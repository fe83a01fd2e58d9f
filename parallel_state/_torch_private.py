"""Every use of torch's private interfaces, each behind a probe."""

import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.function import FunctionCtx

from ._errors import StateError


def group_counter() -> int | None:
    """The number from which torch will name its next group, or None if this torch hides it."""
    count = getattr(getattr(dist.distributed_c10d, "_world", None), "group_count", None)
    return count if isinstance(count, int) else None


def set_group_counter(count: int) -> None:
    dist.distributed_c10d._world.group_count = count


def forget_device_meshes() -> None:
    """Clear DTensor's caches. A new mesh compares equal to a dead one, and would be served its groups."""
    if "torch.distributed.tensor" in sys.modules:
        from torch.distributed.tensor import debug

        getattr(debug, "_clear_sharding_prop_cache", lambda: None)()


def scaled_mm() -> Callable[..., torch.Tensor] | None:
    """The FP8 matrix product, if this torch has it."""
    return getattr(torch, "_scaled_mm", None)


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """Fail if `condition` is false, without waiting for the device."""
    torch._assert_async(condition, message)


def backward_pass_id() -> int | None:
    """Identifies the backward pass that this thread is running, if it is running one."""
    task = torch._C._current_graph_task_id()
    return None if task == -1 else task


def after_backward_pass(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward pass ends."""
    engine = getattr(torch.autograd.Variable, "_execution_engine", None)
    if engine is None:
        raise StateError(f"torch {torch.__version__} has no end-of-backward hook. Use an fp8.Fp8Manager.")
    engine.queue_callback(callback)


def inside_autograd_function() -> bool:
    """Whether gradients are off because an autograd function is running, and not because of `no_grad`."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def may_be_checkpointed() -> bool:
    """A quick test that is false when no activation checkpoint of any kind can be running."""
    hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    return hooks is None or hooks(True) is not None or inside_autograd_function() or backward_pass_id() is not None


def checkpoint_of(frame: FrameType) -> Iterator[tuple[Any, bool]]:
    """If `frame` runs one of torch's checkpoints: an object that lives as long as it, and whether it replays.

    Torch has no hook for this. A reentrant checkpoint (Megatron's and DeepSpeed's too) is an autograd
    function, known by its context. A non-reentrant one is known by its record in `torch.utils.checkpoint`.
    """
    code = frame.f_code
    if code.co_name in ("forward", "backward"):
        if code.co_argcount and code.co_varnames[0] != "self":
            context = frame.f_locals.get(code.co_varnames[0])
            if isinstance(context, FunctionCtx):
                yield context, code.co_name == "backward"
    elif frame.f_globals.get("__name__") == "torch.utils.checkpoint":
        if code.co_name == "unpack_hook" and "frame" in frame.f_locals:
            yield frame.f_locals["frame"], True
        elif (paused := getattr(frame.f_locals.get("gen"), "gi_frame", None)) and "new_frame" in paused.f_locals:
            yield paused.f_locals["new_frame"], False


def hide_from_ddp(module: torch.nn.Module, parameter_names: list[str]) -> None:
    """Have a DDP wrapper of `module` neither broadcast nor reduce these parameters."""
    torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, parameter_names)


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
    return backend if min(backend.get_build_nccl_version(), backend.get_runtime_nccl_version()) >= (2, 29, 7) else None


def reshape_result(temporary: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Reshape a tensor that nothing else holds, as `matmul` does, so that the result is not marked as a view.

    An in-place operation on a view would drop the hook by which FSDP2 gathers weights for the backward pass.
    """
    return torch.ops.aten._unsafe_view.default(temporary, shape)
