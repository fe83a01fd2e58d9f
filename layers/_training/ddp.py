"""A DDP wrapper that sums its gradients, and follows changes to the module's parameters."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from parallel_state import StateError, _torch_private
from parallel_state._sharding import is_expert

from .._state import Entry, ModelIndex
from .experts import in_stacks, is_summed, note_summed

_UNDO_AVERAGE = "parallel_state.undo_average"  # a key in the metadata of an autograd node
_Places = Sequence[tuple[dict[str, Any], str]]  # a module's parameters by name, and one name


def replicate(index: ModelIndex, find_unused: bool) -> nn.Module:
    """The wrapper of the index's one chunk, or that chunk if it has nothing dense to reduce."""
    (module,) = index.chunks
    wrapper = _wrap(index, find_unused_parameters=find_unused)
    if wrapper is not None:
        _Follower().attach(wrapper)
    elif index.context and _size_of(index, "dp_cp") > 1 and (frozen := _on_dense_group(index)):
        module.register_forward_hook(_Unwrapped(frozen, index.context.group("dp_cp"), find_unused))
    outermost = module if wrapper is None else wrapper

    stacks = in_stacks(index)
    if stacks and index.context is not None and _size_of(index, "edp") > 1:
        if not _has_one_group(index):
            index.participants("edp").meet("data_parallel()")
            group = index.context.group("edp")
            outermost.register_forward_hook(_ExpertSums(stacks, group, find_unused))
        note_summed([entry.tensor for entry in stacks])
    return outermost


def wrappers_in(chunk: nn.Module) -> list[DistributedDataParallel]:
    """The chunk's DDP wrappers, including those of its hooks, which are not among its modules."""
    wrappers = []
    for module in chunk.modules():
        if isinstance(module, DistributedDataParallel):
            wrappers.append(module)
        for hook in _torch_private.forward_hooks(module):
            if isinstance(hook, _ExpertSums) and (wrapper := hook.wrapper()) is not None:
                wrappers.append(wrapper)
    return wrappers


def follow_replacements(chunk: nn.Module) -> None:
    """Have `is_summed` know of experts that were replaced since the last forward pass."""
    for module in chunk.modules():
        for hook in _torch_private.forward_hooks(module):
            if isinstance(hook, _ExpertSums):
                hook.follow_replacements()


def sums_gradients(wrapper: DistributedDataParallel) -> bool:
    """Whether `replicate` made it."""
    return any(isinstance(hook, _Follower) for hook in _torch_private.forward_pre_hooks(wrapper))


def forget_unwrapped(module: nn.Module) -> None:
    """Take `module` back from an earlier call that found it frozen, and left it unwrapped."""
    for part in module.modules():
        for hook in _torch_private.forward_hooks(part):
            if isinstance(hook, _Unwrapped):
                hook.retire()


class _Stacks(nn.ParameterList):
    """Some of a model's parameters, for a DDP wrapper that is shown the model's output."""

    def __call__(self, output: Any) -> Any:
        return output


class _ExpertSums:
    """A model's forward hook, which has a second DDP sum its stacks of experts over `edp`.

    That one too reduces bucket by bucket, while the backward pass goes on.
    """

    def __init__(
        self,
        entries: list[Entry],
        group: dist.ProcessGroup | None = None,
        find_unused: bool = False,
    ) -> None:
        self._places: _Places = [
            (_torch_private.parameters_of(one.module), one.key) for one in entries
        ]
        self._stacks = _Stacks(entry.tensor for entry in entries)
        self._group = group
        self._find_unused = find_unused
        self._wrapper: DistributedDataParallel | None = None
        self._await_call(False)  # as an earlier wrapper may
        self._start(init_sync=True)
        self._await_call(True)

    def wrapper(self) -> DistributedDataParallel | None:
        """None while all stacks are frozen."""
        self.follow_replacements()
        if self._wrapper is None and torch.is_grad_enabled():
            self._start(init_sync=False)
        return self._wrapper

    def follow_replacements(self) -> None:
        """Take the parameters that the modules have now, as after a load with `assign=True`."""
        for number, (parameters, key) in enumerate(self._places):
            now = parameters.get(key)
            if isinstance(now, nn.Parameter) and now is not self._stacks[number]:
                if is_summed(self._stacks[number]):
                    note_summed([now])
                self._stacks[number] = now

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


class _Unwrapped(_ExpertSums):
    """The same, for the dense parameters of a module that DDP would not take, as none trained.

    Its DDP starts when one is thawed. Until then, the hook does not break a compiled graph.
    """

    _group = _wrapper = None  # for pickles of an earlier release, whose hook only warned
    _places: _Places = ()

    def __call__(self, model: nn.Module, args: Any, output: Any = None) -> Any:
        if any(getattr(held.get(key), "requires_grad", False) for held, key in self._places):
            return super().__call__(model, args, output)
        return output

    def retire(self) -> None:
        """Sum nothing from now on."""
        if self._wrapper is not None:
            _torch_private.retire_reducer(self._wrapper)
            for parameter in _torch_private.reduced_parameters(self._wrapper):
                _UndoAverage.of(_accumulator_of(parameter)).wrappers.pop(self._wrapper, None)
        self._group = self._wrapper = None
        self._places = ()


class _Follower:
    """A wrapper's forward hooks, which have it reduce gradients that DDP alone would miss.

    DDP keeps to the parameters that it saw first, so it is started anew after one is thawed, frozen
    or cast. And it reduces only in the first backward pass after a forward pass, so a later one
    through the same output ends with a reduction of ours.
    """

    def __init__(self) -> None:
        self._accumulators: list[Any] = []  # any such change shows in these
        self._is_prepared = False  # DDP will reduce the next gradients
        self._has_gradients = False  # since the running backward pass reached an output
        self._backward_pass: int | None = None  # the last that reached one

    def attach(self, wrapper: DistributedDataParallel) -> None:
        self.begin(wrapper)
        wrapper.register_forward_pre_hook(self)
        wrapper.register_forward_hook(self.after_forward)

    def begin(self, wrapper: DistributedDataParallel) -> None:
        for node in self._accumulators:
            _UndoAverage.of(node).is_left_out = True
        self._accumulators = _accumulators_of(wrapper)
        for node in self._accumulators:
            hook = _UndoAverage.of(node)
            hook.wrappers[wrapper] = self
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

    @_torch_private.never_compiled
    def after_forward(self, wrapper: DistributedDataParallel, _args: Any, output: Any) -> None:
        if not (torch.is_grad_enabled() and wrapper.require_backward_grad_sync):
            return
        self._is_prepared = True
        hook = partial(self._before_backward, weakref.ref(wrapper))
        for tensor in _torch_private.tensors_within(output):
            base = _torch_private.base_of(tensor)  # a view that is changed in place loses its hooks
            for one in (tensor, base):
                if one is not None and one.grad_fn is not None:
                    one.register_hook(hook)

    def note_gradient(self) -> None:
        """A parameter's `.grad` is about to get a term."""
        self._is_prepared = False
        self._has_gradients = True

    def _before_backward(self, reference: Callable[[], Any], _grad: torch.Tensor) -> None:
        now = _torch_private.backward_pass_id()
        if now == self._backward_pass or (wrapper := reference()) is None:
            return
        self._backward_pass = now
        self._has_gradients = False
        if not self._is_prepared and not _torch_private.is_reducing(wrapper):
            _torch_private.after_backward_pass(partial(self._reduce_again, wrapper))

    def _reduce_again(self, wrapper: DistributedDataParallel) -> None:
        """What earlier passes have summed is equal on all ranks, so its average is itself."""
        if self._has_gradients:  # `torch.autograd.grad` gives none
            _torch_private.reduce_now(wrapper)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # a copy of the wrapper has other parameters


class _UndoAverage:
    """It scales each new term of a parameter's gradient, so that DDP's average is a sum.

    A summing hook would sum earlier passes' terms again. This one is on the node that adds to
    `.grad`, which `torch.autograd.grad` does not run.
    """

    def __init__(self) -> None:
        self.wrappers: weakref.WeakKeyDictionary[Any, _Follower] = weakref.WeakKeyDictionary()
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
        for follower in self.wrappers.values():
            follower.note_gradient()
        return (grad * wrapper.process_group.size(),)


def _wrap(index: ModelIndex, **options: bool) -> DistributedDataParallel | None:
    (module,) = index.chunks
    reduced = {entry.tensor for entry in _on_dense_group(index)}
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


def _on_dense_group(index: ModelIndex) -> list[Entry]:
    """The parameters that are summed over DP x CP."""
    dense = [entry for entry in index.parameters if not is_expert(entry.spec)]
    return dense + (in_stacks(index) if _has_one_group(index) else [])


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
