"""A DDP wrapper that sums its gradients, and follows changes to the module's parameters."""

import warnings
import weakref
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from parallel_state import LayoutWarning, StateError, _torch_private
from parallel_state._sharding import is_expert

from .._state import ModelIndex
from .experts import in_stacks, note_summed

_UNDO_AVERAGE = "parallel_state.undo_average"  # a key in the metadata of an autograd node


def replicate(index: ModelIndex, find_unused: bool) -> nn.Module:
    """The wrapper of the index's one chunk, or that chunk if it has nothing dense to reduce."""
    (module,) = index.chunks
    wrapper = _wrap(index, find_unused_parameters=find_unused)
    if wrapper is not None:
        _Follower().attach(wrapper)
    elif _size_of(index, "dp_cp") > 1 and (frozen := _on_dense_group(index)):
        module.register_forward_pre_hook(_Unwrapped(frozen))
    outermost = module if wrapper is None else wrapper

    stacks = [entry.tensor for entry in in_stacks(index)]
    if stacks and index.context is not None and _size_of(index, "edp") > 1:
        if not _has_one_group(index):
            index.participants("edp").meet("data_parallel()")
            group = index.context.group("edp")
            outermost.register_forward_hook(_ExpertSums(stacks, group, find_unused))
        note_summed(stacks)
    return outermost


def wrappers_in(chunk: nn.Module) -> list[DistributedDataParallel]:
    """The chunk's DDP wrappers, including its experts', which are not among its modules."""
    wrappers = []
    for module in chunk.modules():
        if isinstance(module, DistributedDataParallel):
            wrappers.append(module)
        for hook in _torch_private.forward_hooks(module):
            if isinstance(hook, _ExpertSums) and (wrapper := hook.wrapper()) is not None:
                wrappers.append(wrapper)
    return wrappers


def sums_gradients(wrapper: DistributedDataParallel) -> bool:
    """Whether `replicate` made it."""
    return any(isinstance(hook, _Follower) for hook in _torch_private.forward_pre_hooks(wrapper))


def forget_unwrapped(module: nn.Module) -> None:
    """Silence the warning of an earlier call that left the frozen `module` unwrapped."""
    for part in module.modules():
        for hook in _torch_private.forward_pre_hooks(part):
            if isinstance(hook, _Unwrapped):
                hook.frozen.clear()


class _Unwrapped:
    """The forward hook of a module that DDP would not take, as nothing in it trained."""

    def __init__(self, frozen: list[torch.Tensor]) -> None:
        self.frozen = frozen

    def __call__(self, _module: nn.Module, _args: Any) -> None:
        if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in self.frozen):
            self.frozen.clear()
            warnings.warn(
                "This module was wholly frozen when data_parallel() got it, so nothing sums the "
                "gradients that it has now. Call data_parallel() again after thawing it.",
                LayoutWarning,
                stacklevel=1,
            )


class _Stacks(nn.ParameterList):
    """The experts' parameters, for a DDP wrapper that is shown the model's output."""

    def __call__(self, output: Any) -> Any:
        return output


class _ExpertSums:
    """A model's forward hook, which has a second DDP sum its stacks of experts over `edp`.

    That one too reduces bucket by bucket, while the backward pass goes on.
    """

    def __init__(
        self,
        parameters: list[torch.Tensor],
        group: dist.ProcessGroup | None = None,
        find_unused: bool = False,
    ) -> None:
        self._stacks = _Stacks(parameters)
        self._group = group
        self._find_unused = find_unused
        self._wrapper: DistributedDataParallel | None = None
        self._await_call(False)  # as an earlier wrapper may
        self._start(init_sync=True)
        self._await_call(True)

    def wrapper(self) -> DistributedDataParallel | None:
        """None while all stacks are frozen."""
        if self._wrapper is None and torch.is_grad_enabled():
            self._start(init_sync=False)
        return self._wrapper

    @_torch_private.never_compiled
    def __call__(self, model: nn.Module, _args: Any, output: Any) -> Any:
        wrapper = self.wrapper()
        if wrapper is None:
            return output
        if self._awaits_call and torch.is_grad_enabled():
            self._await_call(False)
        reduces = vars(model).get("require_backward_grad_sync", True)  # false in its `no_sync`
        with nullcontext() if reduces else wrapper.no_sync():
            return wrapper(output)

    def _await_call(self, awaits: bool) -> None:
        self._awaits_call = awaits
        for stack in self._stacks:
            if stack.requires_grad:
                _UndoAverage.of(_accumulator_of(stack)).awaits_call = awaits

    def _start(self, init_sync: bool) -> None:
        if self._group is not None:
            self._wrapper = _wrapper_of(
                self._stacks,
                self._group,
                find_unused_parameters=self._find_unused,
                init_sync=init_sync,
            )
        if self._wrapper is not None:
            _Follower().attach(self._wrapper)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ([],)  # a copy of the model is not wrapped


class _Follower:
    """A wrapper's forward hook. It starts DDP anew after a parameter is thawed, frozen or cast.

    DDP would go on with the parameters that it saw first, and leave the others unreduced.
    """

    def __init__(self) -> None:
        self._accumulators: list[Any] = []  # any such change shows in these

    def attach(self, wrapper: DistributedDataParallel) -> None:
        self.begin(wrapper)
        wrapper.register_forward_pre_hook(self)

    def begin(self, wrapper: DistributedDataParallel) -> None:
        for node in self._accumulators:
            _UndoAverage.of(node).is_left_out = True
        self._accumulators = _accumulators_of(wrapper)
        for node in self._accumulators:
            hook = _UndoAverage.of(node)
            hook.wrappers.add(wrapper)
            hook.is_left_out = False

    @_torch_private.never_compiled
    def __call__(self, wrapper: DistributedDataParallel, _args: Any) -> None:
        if not torch.is_grad_enabled() or _accumulators_of(wrapper) == self._accumulators:
            return
        _torch_private.retire_reducer(wrapper)
        # The replicas are equal already. If they are not, making them so would hide it.
        options = {"find_unused_parameters": wrapper.find_unused_parameters, "init_sync": False}
        if isinstance(wrapper.module, _Stacks):
            fresh = _wrapper_of(wrapper.module, wrapper.process_group, **options)
        else:
            fresh = _wrap(ModelIndex(wrapper.module), **options)
        if fresh is not None:
            _torch_private.replace_reducer(wrapper, fresh)
        self.begin(wrapper)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # a copy of the wrapper has other parameters


class _UndoAverage:
    """It scales each new term of a parameter's gradient, so that DDP's average is a sum.

    A summing hook would sum earlier passes' terms again. This one is on the node that adds to
    `.grad`, which `torch.autograd.grad` does not run.
    """

    def __init__(self) -> None:
        self.wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self.is_left_out = False  # of DDP, having been frozen
        self.awaits_call = False  # of the model, whose forward hook alone starts the experts' sums

    @classmethod
    def of(cls, node: Any) -> "_UndoAverage":
        """A parameter has one, however often it is wrapped."""
        if _UNDO_AVERAGE not in node.metadata:
            node.metadata[_UNDO_AVERAGE] = cls()
            node.register_prehook(node.metadata[_UNDO_AVERAGE])
        return node.metadata[_UNDO_AVERAGE]

    def __call__(self, grads: tuple[torch.Tensor | None]) -> tuple[torch.Tensor | None]:
        (grad,) = grads
        wrapper = next(iter(self.wrappers), None)
        if wrapper is None or grad is None:
            return grads
        if self.awaits_call:
            raise StateError(
                "Experts got a gradient, but what data_parallel() returned was never called, so "
                "nothing would sum it. Call model(...), and not forward() or another method."
            )
        if self.is_left_out:  # but a forward pass from before that has reached it
            total = grad.clone(memory_format=torch.contiguous_format)
            dist.all_reduce(total, group=wrapper.process_group)
            return (total,)
        return (grad * wrapper.process_group.size(),)


def _wrap(index: ModelIndex, **options: bool) -> DistributedDataParallel | None:
    (module,) = index.chunks
    reduced = set(_on_dense_group(index))
    trains = any(parameter.requires_grad for parameter in reduced)
    if not trains or index.context is None or _size_of(index, "dp_cp") == 1:
        return None
    index.participants("dp_cp").meet("data_parallel()")
    if others := [name for name, one in module.named_parameters() if one not in reduced]:
        _torch_private.hide_from_ddp(module, others)
    return _wrapper_of(module, index.context.group("dp_cp"), reduced, **options)


def _wrapper_of(
    module: nn.Module,
    group: dist.ProcessGroup,
    reduced: set[torch.Tensor] | None = None,
    **options: bool,
) -> DistributedDataParallel | None:
    """None if none of the `reduced` parameters trains. By default those are all."""
    parameters: list[torch.Tensor] = [
        parameter
        for parameter in module.parameters()
        if parameter.requires_grad and (reduced is None or parameter in reduced)
    ]
    if not parameters:
        return None
    wrapper = _torch_private.replicate(module, process_group=group, **options)
    _settle_buckets(wrapper, parameters)
    return wrapper


def _on_dense_group(index: ModelIndex) -> list[torch.Tensor]:
    """The parameters that are summed over DP x CP."""
    dense = [entry for entry in index.parameters if not is_expert(entry.spec)]
    return [entry.tensor for entry in dense + (in_stacks(index) if _has_one_group(index) else [])]


def _has_one_group(index: ModelIndex) -> bool:
    """Whether experts have the dense layers' replicas. Two DDPs could then share a communicator."""
    context = index.context
    return context is not None and context._members["edp"] == context._members["dp_cp"]


def _size_of(index: ModelIndex, group: str) -> int:
    return 1 if index.context is None else len(index.context._members[group])


def _accumulators_of(wrapper: DistributedDataParallel) -> list[Any]:
    return list(map(_accumulator_of, _torch_private.reduced_parameters(wrapper)))


def _accumulator_of(parameter: torch.Tensor) -> Any:
    """The autograd node that adds to its `.grad`, on which DDP has its hook."""
    return torch.autograd.graph.get_gradient_edge(parameter).node


def _settle_buckets(wrapper: DistributedDataParallel, parameters: list[torch.Tensor]) -> None:
    """Spend DDP's first backward pass, after which it lays its buckets out anew.

    An element's place in a bucket decides the order in which three or more ranks add it up, so the
    first step after a resume would otherwise differ in its last bits from the run that never
    stopped.
    """

    class Touch(nn.Module):
        def forward(self) -> torch.Tensor:
            return torch.stack([parameter.sum().float() for parameter in parameters]).sum()

    module = wrapper.module
    grads = [parameter.grad for parameter in parameters]
    wrapper.module = Touch()
    for parameter in parameters:
        parameter.grad = None
    with torch.enable_grad():
        wrapper().backward()  # from the last parameter to the first, much as a real pass goes
    wrapper.module = module
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = grad
