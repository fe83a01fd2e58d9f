"""Wrapping a model in DDP so that it sums its gradients, and follows changes to its parameters.

DDP has one group. So stacks of experts get a second DDP over `edp`, to which a forward hook shows
the model's output.
"""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from parallel_state import _torch_private
from parallel_state._log import log_once
from parallel_state._sharding import is_expert

from ..._index import Entry, ModelIndex
from ..._modules import Layer
from .ddp_reductions import (
    KEEPS_SIGN,
    Reductions,
    UndoAverage,
    accumulator_of,
    accumulators_of,
    all_negative,
)
from .experts import in_stacks, is_summed, note_summed


def replicate(index: ModelIndex, find_unused: bool) -> nn.Module:
    """Wrap the index's one chunk in DDP. With nothing dense to reduce, return the chunk itself."""
    (module,) = index.chunks
    context = index.context
    if context is not None and max(context.size("dp_cp"), context.size("edp")) > 1:
        # DDP reduces as a backward pass ends. Only a pipeline has it wait for later gradients.
        for layer in module.modules():
            if isinstance(layer, Layer):
                layer._wgrad_queue = None
    wrapper = _wrap_dense(index, find_unused, init_sync=True)
    if wrapper is not None:
        _add_hooks(wrapper)
    elif context and context.size("dp_cp") > 1 and (frozen := _on_dense_group(index)):
        log_once("data_parallel() found no dense parameter that trains. DDP starts when one does.")
        module.register_forward_hook(_FrozenModuleHook(frozen, context.group("dp_cp"), find_unused))
    outermost = module if wrapper is None else wrapper

    stacks = in_stacks(index)
    if stacks and context is not None and context.size("edp") > 1:
        if not _has_one_group(index):
            index.peers("edp").agree("data_parallel()")
            outermost.register_forward_hook(_DdpHook(stacks, context.group("edp"), find_unused))
        note_summed([entry.tensor for entry in stacks])
    return outermost


def wrappers_in(chunk: nn.Module) -> list[DistributedDataParallel]:
    """The chunk's DDP wrappers, including those of its hooks, which are not among its modules."""
    wrappers = []
    for module in chunk.modules():
        if isinstance(module, DistributedDataParallel):
            wrappers.append(module)
        for hook in _torch_private.forward_hooks(module):
            if isinstance(hook, _DdpHook) and (wrapper := hook.wrapper()) is not None:
                wrappers.append(wrapper)
    return wrappers


def follow_replacements(chunk: nn.Module) -> None:
    """Update `is_summed` for experts' parameters that were replaced since the last forward pass."""
    for module in chunk.modules():
        for hook in _torch_private.forward_hooks(module):
            if isinstance(hook, _DdpHook):
                hook.follow_replacements()


def sums_gradients(wrapper: DistributedDataParallel) -> bool:
    """Whether `replicate` made the wrapper, so that it sums where DDP would average."""
    return _before_forward in _torch_private.forward_pre_hooks(wrapper)


def disable_frozen_module_hooks(module: nn.Module) -> None:
    """Disable the hooks of an earlier `data_parallel` that found a part of `module` frozen."""
    for part in module.modules():
        for hook in _torch_private.forward_hooks(part):
            if isinstance(hook, _FrozenModuleHook):
                hook.disable()


class _HookParameters(nn.ParameterList):
    """The module in a `_DdpHook`'s wrapper: some of the model's parameters, and no computation."""

    def __call__(self, output: object) -> object:
        return output


class _DdpHook:
    """A model's forward hook with a DDP of its own, which sums the stacks of experts over `edp`.

    That DDP is called on the model's output, so it too reduces while the backward pass goes on.
    """

    def __init__(
        self,
        entries: list[Entry],
        group: dist.ProcessGroup | None = None,
        find_unused: bool = False,
    ) -> None:
        self._places = [(_torch_private.parameters_of(one.module), one.key) for one in entries]
        self._module = _HookParameters(entry.tensor for entry in entries)
        self._group = group
        self._find_unused = find_unused
        self._wrapper: DistributedDataParallel | None = None
        self._await_call(False)  # an earlier hook may have set it, and `_start` runs a pass
        self._start(init_sync=True)
        self._await_call(True)

    def wrapper(self) -> DistributedDataParallel | None:
        """The hook's DDP wrapper, or None while all of its parameters are frozen."""
        self.follow_replacements()
        if self._wrapper is None and torch.is_grad_enabled():
            self._start(init_sync=False)
        return self._wrapper

    def follow_replacements(self) -> None:
        """Take the parameters that the modules have now, as after a load with `assign=True`."""
        for number, (parameters, key) in enumerate(self._places):
            now = parameters.get(key)
            if isinstance(now, nn.Parameter) and now is not self._module[number]:
                if is_summed(self._module[number]):
                    note_summed([now])
                self._module[number] = now

    @_torch_private.never_compiled
    def __call__(self, model: nn.Module, _args: object, output: object) -> object:
        wrapper = self.wrapper()
        if wrapper is None:
            return output
        if self._awaits_call and torch.is_grad_enabled():
            self._await_call(False)
        reduces = vars(model).get("require_backward_grad_sync", True)  # false in its `no_sync`
        with nullcontext() if reduces else wrapper.no_sync():
            return wrapper(output)

    def _await_call(self, awaits: bool) -> None:
        """Set whether a gradient is an error, since this hook has yet to run."""
        self._awaits_call = awaits
        for parameter in self._module:
            if parameter.requires_grad:
                UndoAverage.of(accumulator_of(parameter)).awaits_call = awaits

    def _start(self, init_sync: bool) -> None:
        if self._group is not None:
            self._wrapper = _new_wrapper(self._module, self._group, self._find_unused, init_sync)
        if self._wrapper is not None:
            _add_hooks(self._wrapper)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), ([],)  # a copy of the model is not wrapped


class _FrozenModuleHook(_DdpHook):
    """A `_DdpHook` for the dense parameters of a module that DDP would refuse, as all are frozen.

    Its DDP starts when one is unfrozen. Until then, the hook does not break a compiled graph.
    """

    def __call__(self, model: nn.Module, args: object, output: object) -> object:
        if any(getattr(held.get(key), "requires_grad", False) for held, key in self._places):
            return super().__call__(model, args, output)
        return output

    def disable(self) -> None:
        """Sum nothing from now on."""
        if self._wrapper is not None:
            _torch_private.remove_reducer_hooks(self._wrapper)
            for parameter in _torch_private.reduced_parameters(self._wrapper):
                UndoAverage.of(accumulator_of(parameter)).indices.pop(self._wrapper, None)
        self._group = self._wrapper = None
        self._places = []


def _add_hooks(wrapper: DistributedDataParallel) -> None:
    Reductions(wrapper)
    wrapper.register_forward_pre_hook(_before_forward)
    wrapper.register_forward_hook(_after_forward)


@_torch_private.never_compiled
def _before_forward(wrapper: DistributedDataParallel, _args: object) -> None:
    """Replace the reducer if parameters were frozen, unfrozen or cast. DDP would keep the old."""
    if not torch.is_grad_enabled():
        return
    reductions = Reductions.of(wrapper)  # a copy of a wrapper has none yet
    if reductions is not None and accumulators_of(wrapper) == reductions.accumulators:
        return
    _torch_private.remove_reducer_hooks(wrapper)
    if reductions is not None:
        reductions.forget_passes()
    # No `init_sync`: the replicas are equal already, and if not, a broadcast would hide it.
    find_unused = wrapper.find_unused_parameters
    if isinstance(wrapper.module, _HookParameters):
        fresh = _new_wrapper(wrapper.module, wrapper.process_group, find_unused, init_sync=False)
    else:
        fresh = _wrap_dense(ModelIndex(wrapper.module), find_unused, init_sync=False)
    if fresh is not None:
        _torch_private.replace_reducer(wrapper, fresh)
    if reductions is None:
        Reductions(wrapper)
    else:
        reductions.begin(wrapper)


@_torch_private.never_compiled
def _after_forward(wrapper: DistributedDataParallel, _args: object, output: object) -> None:
    if torch.is_grad_enabled() and (reductions := Reductions.of(wrapper)) is not None:
        reductions.after_forward(wrapper, output)


def _wrap_dense(
    index: ModelIndex, find_unused: bool, init_sync: bool
) -> DistributedDataParallel | None:
    """A wrapper of the chunk over DP x CP, unless that is one rank or nothing dense trains."""
    (module,) = index.chunks
    reduced = {entry.tensor for entry in _on_dense_group(index)}
    trains = any(parameter.requires_grad for parameter in reduced)
    if not trains or index.context is None or index.context.size("dp_cp") == 1:
        return None
    index.peers("dp_cp").agree("data_parallel()")
    others = [name for name, one in module.named_parameters() if one not in reduced]
    return _new_wrapper(module, index.context.group("dp_cp"), find_unused, init_sync, others)


def _new_wrapper(
    module: nn.Module,
    group: dist.ProcessGroup,
    find_unused: bool,
    init_sync: bool,
    ignored: Sequence[str] = (),
) -> DistributedDataParallel | None:
    """A wrapper whose buckets have their final layout, or None if all of `module` is frozen."""
    if not any(parameter.requires_grad for parameter in module.parameters()):
        return None
    wrapper = _torch_private.new_ddp(
        module,
        ignored,
        process_group=group,
        find_unused_parameters=find_unused,
        init_sync=init_sync,
    )
    _fix_bucket_layout(wrapper)
    return wrapper


def _on_dense_group(index: ModelIndex) -> list[Entry]:
    """The parameters that are summed over DP x CP."""
    dense = [entry for entry in index.parameters if not is_expert(entry.spec)]
    return dense + (in_stacks(index) if _has_one_group(index) else [])


def _has_one_group(index: ModelIndex) -> bool:
    """Whether `edp` is DP x CP. One DDP then sums all, as two could share a communicator."""
    context = index.context
    return context is not None and context.members("edp") == context.members("dp_cp")


def _fix_bucket_layout(wrapper: DistributedDataParallel) -> None:
    """Run a dummy first backward pass, since DDP lays its buckets out anew after the first.

    An element's place in a bucket decides the order in which three or more ranks add it up, so the
    first step after a resume would otherwise differ in its last bits from the run that never
    stopped. The pass also shows whether the back end's sum of negative zeros is negative.
    """
    parameters = _torch_private.reduced_parameters(wrapper)

    class SumOfParameters(nn.Module):
        def forward(self) -> torch.Tensor:
            return torch.stack([parameter.sum().float() for parameter in parameters]).sum()

    module = wrapper.module
    grads = [parameter.grad for parameter in parameters]
    wrapper.module = SumOfParameters()
    for parameter in parameters:
        parameter.grad = None
    with torch.enable_grad():
        (-0.0 * wrapper()).backward()  # from the last parameter to the first, as a real pass goes
    signs = [all_negative(one.grad) for one in parameters if one.grad is not None]
    vars(wrapper)[KEEPS_SIGN] = torch.stack(signs).all()
    wrapper.module = module
    _torch_private.rebuild_buckets(wrapper)  # or the next forward pass would be a collective
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = grad
