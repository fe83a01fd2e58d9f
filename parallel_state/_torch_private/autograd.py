"""The insides of autograd and of `torch.compile`: what is running, and a tensor's hidden state."""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import NoneType
from typing import Any, Protocol, TypeVar, cast

import torch
from torch import nn
from torch.autograd.graph import Node

_F = TypeVar("_F", bound=Callable[..., object])
_PLAIN_TYPES = frozenset({torch.Tensor, nn.Parameter, NoneType})
_AUTOGRAD_AND_AUTOCAST = (
    torch._C.DispatchKeySet(torch._C.DispatchKey.AutogradFunctionality)
    .add(torch._C.DispatchKey.AutocastCUDA)
    .add(torch._C.DispatchKey.AutocastCPU)
)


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


def apply_function(function: type[torch.autograd.Function], *args: object) -> Any:
    """`function.apply(*args)`, without the search for functorch's wrappers if none is active."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return function.apply(*args)
    return super(torch.autograd.Function, function).apply(*args)  # type: ignore[misc]


def take_saved_tensors(ctx: AutogradContext) -> list[Any]:
    """`ctx.saved_tensors`, which `ctx` then holds only if the graph is retained."""
    saved = list(ctx.saved_tensors)
    if not torch.compiler.is_compiling():
        ctx.maybe_clear_saved_tensors()
    return saved


def never_compiled(function: _F) -> _F:
    """Keep `function` uncompiled. `torch.compiler.disable` would import the compiler at once."""
    disabled = torch._disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        if torch.compiler.is_compiling():
            return disabled(*args, **kwargs)
        return function(*args, **kwargs)

    return cast(_F, call)


def called_while_tracing(function: Callable[[], None]) -> Callable[[], None]:
    """`torch.compiler.assume_constant_result`, without its slow import of the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def break_graph(reason: str) -> None:
    """End the graph that is being compiled. Under `fullgraph=True`, the error gives `reason`."""
    torch._dynamo.graph_break(msg=reason)


def are_plain_tensors(*tensors: torch.Tensor | None) -> bool:
    """Whether a kernel may use the tensors as bare memory, unseen by subclasses and tracers."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return False
    has_modes = torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack()
    if has_modes and _is_traced():
        return False
    if torch.autograd.forward_ad._current_level >= 0:  # they may have tangents
        return False
    return _PLAIN_TYPES.issuperset(map(type, tensors))


def below_autograd_and_autocast(
    x: torch.Tensor, *others: torch.Tensor | None
) -> AbstractContextManager[object] | None:
    """A context in which an autograd function's operations bypass autograd and autocast, or None.

    Autograd would record nothing there, but take the host's time. Views and writes are still
    tracked. The result is None for a tensor subclass or a mode, which may need autograd to
    decompose `to` and its like, and for a device with an autocast of its own.
    """
    is_plain = are_plain_tensors(x, *others) and not torch._C._len_torch_dispatch_stack()
    if is_plain and (x.is_cuda or x.is_cpu):
        return torch._C._ExcludeDispatchKeyGuard(_AUTOGRAD_AND_AUTOCAST)
    return None


def _is_traced() -> bool:
    if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None:
        return True
    make_fx = sys.modules.get("torch.fx.experimental.proxy_tensor")  # slow to import
    return make_fx is not None and make_fx.get_proxy_mode() is not None


def is_profiling() -> bool:
    """Whether torch's profiler runs, or its ranges go to NVTX."""
    return torch.autograd.profiler._is_profiler_enabled


def backward_pass_id() -> int | None:
    """The id of the backward pass that this thread is running, or None outside one."""
    task = torch._C._current_graph_task_id()
    return None if task == -1 else task


def wants_all_gradients() -> bool:
    """Whether this backward pass has no `inputs` and is not `autograd.grad`, as when compiled."""
    return torch.compiler.is_compiling() or torch.autograd._is_checkpoint_valid()


def wanted_gradients(ctx: AutogradContext) -> list[bool]:
    """For each tensor that an autograd function took, whether this pass will use its gradient.

    Unlike `ctx.needs_input_grad`, this follows the `inputs` of `backward` and `autograd.grad`.
    """

    def will_run(node: Node | None) -> bool:
        try:
            return node is not None and torch._C._will_engine_execute_node(node)
        except RuntimeError:  # torch raises for a leaf that `torch.autograd.grad` was asked about
            return True

    return [will_run(node) for node, _ in ctx.next_functions]


def after_backward_pass(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def after_outermost_backward_pass(callback: Callable[[], None]) -> None:
    """Call `callback` when the outermost backward pass ends. A reentrant checkpoint nests them."""

    def at_end() -> None:
        node = torch._C._current_autograd_node()  # of the pass around this one
        if node is None:
            callback()
        else:
            node.register_hook(lambda *_: after_outermost_backward_pass(callback))

    after_backward_pass(at_end)


def call_in_backward_pass(function: Callable[[], None]) -> None:
    """Call `function` inside an empty backward pass, whose end runs the queued callbacks."""
    start = torch.zeros((), device="cpu", requires_grad=True)
    start.register_hook(lambda _: function())
    start.backward()


def inside_autograd_function() -> bool:
    """Whether gradients are off because an autograd function runs, not because of `no_grad`."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def may_be_checkpointed() -> bool:
    """Whether an activation checkpoint of any kind may be running. It is quick to ask."""
    if torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:
        return True
    return torch._C._current_graph_task_id() != -1 or inside_autograd_function()


def writes_to(tensor: torch.Tensor) -> int:
    """How often `tensor` has been changed in place. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that `tensor` is a view of, if it is a view."""
    return tensor._base


def looked_up_indices(node: Any) -> torch.Tensor | None:
    """The indices that an embedding's autograd node keeps, unless a hook has packed them away.

    Unpacking them would make a checkpoint recompute.
    """
    indices = node._raw_saved_indices.data if node.name() == "EmbeddingBackward0" else None
    return indices if isinstance(indices, torch.Tensor) else None


def gradient_hooks(tensor: torch.Tensor) -> list[Callable[..., object]]:
    """The hooks that `register_hook` has put on `tensor`."""
    return list((tensor._backward_hooks or {}).values())


def reconnect_gradient_hooks(tensor: torch.Tensor) -> None:
    """Give autograd the hooks of `tensor` again. It loses them in `swap_tensors`."""
    if tensor._backward_hooks is not None:
        tensor._backward_hooks = tensor._backward_hooks
