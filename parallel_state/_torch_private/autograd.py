"""What autograd, activation checkpoints and the compiler are doing just now."""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol, TypeVar, cast

import torch
from torch import nn
from torch.autograd.function import FunctionCtx

from .._errors import StateError

_F = TypeVar("_F", bound=Callable[..., Any])


class AutogradContext(Protocol):
    """The `ctx` of an autograd function. Torch's own type lacks most of what it has."""

    saved_tensors: tuple[torch.Tensor, ...]
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: torch.Tensor | None) -> None: ...
    def __getattr__(self, name: str) -> Any: ...
    def __setattr__(self, name: str, value: object) -> None: ...


def function_result(result: torch.Tensor) -> torch.Tensor:
    """What the forward pass of an autograd function must return in place of `result`.

    Compiled by torch 2.11, a function whose last operation returns its own argument, as an in-place
    one or a `.to` with nothing to do does, silently gives zero gradients. A new tensor on the same
    memory avoids that.
    """
    return result.view_as(result) if torch.compiler.is_compiling() else result


def never_compiled(function: _F) -> _F:
    """As `torch.compiler.disable`, which would import the compiler at once."""
    disabled = torch._disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return disabled(*args, **kwargs)
        return function(*args, **kwargs)

    return cast(_F, call)


def break_graph(reason: str) -> None:
    """End the graph that is being compiled. Under `fullgraph=True`, the error gives `reason`."""
    torch._dynamo.graph_break(msg=reason)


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


def after_outermost_backward_pass(callback: Callable[[], None]) -> None:
    """The same, but not at the end of a pass within a pass, as a reentrant checkpoint runs."""

    def at_end() -> None:
        node = torch._C._current_autograd_node()  # of the pass around this one
        if node is None:
            callback()
        else:
            node.register_hook(lambda *_: after_backward_pass(at_end))

    after_backward_pass(at_end)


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


def writes_to(tensor: torch.Tensor) -> int:
    """How often `tensor` has been changed in place. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that `tensor` is a view of."""
    return tensor._base


def looked_up_indices(node: Any) -> torch.Tensor | None:
    """The indices that an embedding's autograd node keeps, unless a hook has packed them away.

    Unpacking them would make a checkpoint recompute.
    """
    indices = node._raw_saved_indices.data if node.name() == "EmbeddingBackward0" else None
    return indices if isinstance(indices, torch.Tensor) else None


def gradient_hooks(tensor: torch.Tensor) -> list[Callable[..., Any]]:
    """What `register_hook` has put on `tensor`."""
    return list((tensor._backward_hooks or {}).values())


def reconnect_gradient_hooks(tensor: torch.Tensor) -> None:
    """After `swap_tensors`, a tensor still lists its hooks, but autograd has lost them."""
    if tensor._backward_hooks is not None:
        tensor._backward_hooks = tensor._backward_hooks
