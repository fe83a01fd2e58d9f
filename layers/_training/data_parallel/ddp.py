"""A DDP wrapper that sums its gradients, and follows changes to the module's parameters."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from parallel_state import _torch_private
from parallel_state._sharding import is_expert

from ..._index import Entry, ModelIndex
from .ddp_reductions import (
    KEEPS_SIGN,
    Reductions,
    UndoAverage,
    accumulator_of,
    accumulators_of,
    are_negative,
)
from .experts import in_stacks, is_summed, note_summed

_Places = Sequence[tuple[dict[str, Any], str]]  # a module's parameters by name, and one name


def replicate(index: ModelIndex, find_unused: bool) -> nn.Module:
    """The wrapper of the index's one chunk, or that chunk if it has nothing dense to reduce."""
    (module,) = index.chunks
    wrapper = _wrap(index, find_unused_parameters=find_unused)
    if wrapper is not None:
        _follow(wrapper)
    elif index.context and _size_of(index, "dp_cp") > 1 and (frozen := _on_dense_group(index)):
        module.register_forward_hook(_Unwrapped(frozen, index.context.group("dp_cp"), find_unused))
    outermost = module if wrapper is None else wrapper

    stacks = in_stacks(index)
    if stacks and index.context is not None and _size_of(index, "edp") > 1:
        if not _has_one_group(index):
            index.peers("edp").agree("data_parallel()")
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
    return _before_forward in _torch_private.forward_pre_hooks(wrapper)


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
                UndoAverage.of(accumulator_of(stack)).awaits_call = awaits

    def _start(self, init_sync: bool) -> None:
        if self._group is not None:
            self._wrapper = _wrapper_of(
                self._stacks,
                self._group,
                find_unused_parameters=self._find_unused,
                init_sync=init_sync,
            )
        if self._wrapper is not None:
            _follow(self._wrapper)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ([],)  # a copy of the model is not wrapped


class _Unwrapped(_ExpertSums):
    """The same, for the dense parameters of a module that DDP would not take, as none trained.

    Its DDP starts when one is thawed. Until then, the hook does not break a compiled graph.
    """

    def __call__(self, model: nn.Module, args: Any, output: Any) -> Any:
        if any(getattr(held.get(key), "requires_grad", False) for held, key in self._places):
            return super().__call__(model, args, output)
        return output

    def retire(self) -> None:
        """Sum nothing from now on."""
        if self._wrapper is not None:
            _torch_private.retire_reducer(self._wrapper)
            for parameter in _torch_private.reduced_parameters(self._wrapper):
                UndoAverage.of(accumulator_of(parameter)).indices.pop(self._wrapper, None)
        self._group = self._wrapper = None
        self._places = ()


def _follow(wrapper: DistributedDataParallel) -> None:
    Reductions(wrapper)
    wrapper.register_forward_pre_hook(_before_forward)
    wrapper.register_forward_hook(_after_forward)


@_torch_private.never_compiled
def _before_forward(wrapper: DistributedDataParallel, _args: Any) -> None:
    """DDP keeps to the parameters that it saw first. Restart it after a freeze, thaw or cast."""
    if not torch.is_grad_enabled():
        return
    reductions = Reductions.of(wrapper)  # a copy of a wrapper has none yet
    if reductions is not None and accumulators_of(wrapper) == reductions.accumulators:
        return
    _torch_private.retire_reducer(wrapper)
    if reductions is not None:
        reductions.forget_passes()
    # The replicas are equal already. If they are not, making them so would hide it.
    options = {"find_unused_parameters": wrapper.find_unused_parameters, "init_sync": False}
    if isinstance(wrapper.module, _Stacks):
        fresh = _wrapper_of(wrapper.module, wrapper.process_group, **options)
    else:
        fresh = _wrap(ModelIndex(wrapper.module), **options)
    if fresh is not None:
        _torch_private.replace_reducer(wrapper, fresh)
    if reductions is None:
        Reductions(wrapper)
    else:
        reductions.begin(wrapper)


@_torch_private.never_compiled
def _after_forward(wrapper: DistributedDataParallel, _args: Any, output: Any) -> None:
    if torch.is_grad_enabled() and (reductions := Reductions.of(wrapper)) is not None:
        reductions.after_forward(wrapper, output)


def _wrap(index: ModelIndex, **options: bool) -> DistributedDataParallel | None:
    (module,) = index.chunks
    reduced = {entry.tensor for entry in _on_dense_group(index)}
    trains = any(parameter.requires_grad for parameter in reduced)
    if not trains or index.context is None or _size_of(index, "dp_cp") == 1:
        return None
    index.peers("dp_cp").agree("data_parallel()")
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
    return context is not None and context.members("edp") == context.members("dp_cp")


def _size_of(index: ModelIndex, group: str) -> int:
    return 1 if index.context is None else index.context.size(group)


def _settle_buckets(wrapper: DistributedDataParallel, parameters: list[torch.Tensor]) -> None:
    """Spend DDP's first backward pass, after which it lays its buckets out anew.

    An element's place in a bucket decides the order in which three or more ranks add it up, so the
    first step after a resume would otherwise differ in its last bits from the run that never
    stopped. The pass also shows whether the back end's sum of negative zeros is negative.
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
        (-0.0 * wrapper()).backward()  # from the last parameter to the first, as a real pass goes
    signs = [are_negative(one.grad) for one in parameters if one.grad is not None]
    vars(wrapper)[KEEPS_SIGN] = torch.stack(signs).all()
    wrapper.module = module
    _torch_private.rebuild_buckets(wrapper)  # or the next forward pass would be a collective
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = grad
