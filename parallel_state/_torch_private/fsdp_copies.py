"""An FSDP2 parameter group whose gathered copies never outlive the shards' values.

Importing this module imports FSDP2, which is slow.
"""

from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

from .._errors import StateError
from .autograd import backward_pass_id, inside_autograd_function, writes_to
from .wrappers import parameter_groups, tensors_within


class FreshParamGroup(FSDPParamGroup):
    """FSDP2's parameter group, made safe for a forward pass that no backward pass follows.

    FSDP2 keeps some units gathered after a forward pass, and reuses those copies whatever happens
    to the shards. Here, a pass without gradients frees them. After one with gradients they are
    *parked*: only a backward pass reuses them, and `parameters()` gives the shards. A module's
    attributes still give the copies, as a loss may need the head's weight.

    None of this applies after `set_reshard_after_backward(False)`, which asks to keep the copies.
    """

    def set_up(self) -> None:
        """In place of a constructor: FSDP2 has made the object."""
        self._trainable: list[bool] = []  # each copy's `requires_grad`, as FSDP2 last set it
        self._parked_versions: list[int] | None = None
        self._awaits_backward = False

    def end_forward(self) -> None:
        """Free or park the copies, when the outermost unit's forward pass has ended."""
        if not self.is_unsharded or not self.reshard_after_backward:
            return
        # A reentrant checkpoint turns gradients off for a pass that does train.
        self._awaits_backward |= torch.is_grad_enabled() or inside_autograd_function()
        if not self._awaits_backward:
            self._to_sharded()
        elif self._parked_versions is None:
            self._park()

    def unshard(self, async_op: bool = False) -> None:
        if self._parked_versions is not None and backward_pass_id() is None:
            self._to_sharded()
            self._awaits_backward = True
        elif self._parked_versions is not None:
            self._unpark()
            self._follow_freezing()
            for record in self.fsdp_params:
                record.to_unsharded()
            self._note_trainable()
        if self._all_gather_result is None and not self.is_unsharded:
            self._before_gather()
        super().unshard(async_op)

    def _before_gather(self) -> None:
        """For a subclass."""

    def post_backward(self, *unused: Any) -> None:
        if not self._trainable:  # it has never run, and FSDP2 would look for its copies
            return
        super().post_backward(*unused)
        # A reentrant checkpoint may run the unit again. FSDP2 would take that for a part of the
        # pass that has just ended, and never reduce its gradients.
        unit: Any = self.modules[0]
        unit._get_fsdp_state()._training_state = TrainingState.IDLE

    def _to_unsharded(self) -> None:
        if self.is_unsharded:
            return
        super()._to_unsharded()
        if not self._trainable:  # FSDP2 gathers into the same objects every time
            self._widen_gradients()
        self._note_trainable()

    def _to_sharded(self) -> None:
        if self._parked_versions is not None:
            self._unpark()
        if self.is_unsharded:
            self._follow_freezing()
        self._awaits_backward = False
        super()._to_sharded()

    def _widen_gradients(self) -> None:
        """FSDP2 would widen a gradient after its first pass, and fail if that is the last."""
        if hasattr(self, "_set_unsharded_grad_dtypes"):  # torch 2.16 sees to it
            return
        for record in self.fsdp_params:
            dtype = record.mp_policy.reduce_dtype
            if dtype is not None and record.unsharded_param.is_floating_point():
                record.unsharded_param.grad_dtype = dtype

    def _note_trainable(self) -> None:
        self._trainable = [record.unsharded_param.requires_grad for record in self.fsdp_params]

    def _follow_freezing(self) -> None:
        """Freeze or thaw the shards whose copies the user has. FSDP2 would forget it."""
        for record, was_trainable in zip(self.fsdp_params, self._trainable, strict=True):
            if record.unsharded_param.requires_grad != was_trainable:
                record.sharded_param.requires_grad_(not was_trainable)

    def _park(self) -> None:
        self._parked_versions = [writes_to(record.unsharded_param) for record in self.fsdp_params]
        for record in self.fsdp_params:
            record._setattr_on_modules(record.sharded_param)
            record.unsharded_param.__class__ = _ParkedParameter
            for module, name in _places_of(record):
                vars(module)[name] = record.unsharded_param  # found before the module's parameters

    def _unpark(self) -> None:
        versions = self._parked_versions or []
        self._parked_versions = None
        changed = None
        for record, version in zip(self.fsdp_params, versions, strict=True):
            record.unsharded_param.__class__ = nn.Parameter
            for module, name in _places_of(record):
                vars(module).pop(name, None)
            if writes_to(record.unsharded_param) != version:
                changed = record._param_fqn
        if changed is not None:
            self._to_sharded()
            raise StateError(
                f"{changed} was changed between a forward pass and its backward pass, when the "
                "module's attribute is FSDP2's gathered copy, so the change is lost. Run a pass "
                "that needs no gradients under torch.no_grad(), or change model.parameters()."
            )


class _ParkedParameter(nn.Parameter):
    """A gathered copy whose version counter sees writes through `.data` too."""

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        torch.autograd.graph.increment_version(self)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def after_forward(unit: Any, _args: Any, output: Any) -> None:
    """A unit's forward hook, which runs after FSDP2's own, and also if the pass has raised."""
    state = unit._get_fsdp_state()
    for tensor in tensors_within(output):
        if tensor._base is not None and tensor._base.grad_fn is not None:
            _hook_base(tensor, state)
    if backward_pass_id() is not None:
        return
    shared = state._state_ctx
    if state._training_state is TrainingState.FORWARD:  # it has raised
        for part in (state, *parameter_groups(state)):
            part._training_state = TrainingState.IDLE
        if shared.iter_forward_root is state:
            shared.iter_forward_root = None
    if shared.iter_forward_root is None:
        for group in (group for one in shared.all_states for group in parameter_groups(one)):
            if isinstance(group, FreshParamGroup):
                group.end_forward()


def _hook_base(view: Any, state: Any) -> None:
    """A view that is changed in place loses its hooks, and so FSDP2's. Its base keeps them."""
    if not (view.requires_grad and torch.is_grad_enabled()):
        return
    was_reached = False

    def at_view(_grad: torch.Tensor) -> None:
        nonlocal was_reached
        was_reached = True

    def at_base(grad: torch.Tensor) -> None:
        if not was_reached:
            state._pre_backward(grad)

    view.register_hook(at_view)
    view._base.register_hook(at_base)


def _places_of(record: Any) -> list[tuple[nn.Module, str]]:
    """Each module that has the parameter, and its name there."""
    info = record._module_info
    shared = zip(info.shared_modules, info.shared_param_names, strict=True)
    return [(info.module, info.param_name), *shared]
