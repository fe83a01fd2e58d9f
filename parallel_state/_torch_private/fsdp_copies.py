"""An FSDP2 parameter group whose gathered copies of the parameters never go stale."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

from .._errors import StateError
from .autograd import backward_pass_id, inside_autograd_function, writes_to
from .fsdp import parameter_groups
from .modules import tensors_within

if TYPE_CHECKING:
    from torch.distributed.fsdp import FSDPModule
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState


class UpToDateParamGroup(FSDPParamGroup):
    """FSDP2's parameter group, made safe for a forward pass that no backward pass follows.

    FSDP2 keeps some units gathered after a forward pass, and reuses those copies whatever happens
    to the shards. Here, a pass without gradients frees them. After one with gradients they are
    hidden: only a backward pass reuses them, and `parameters()` gives the shards. A module's
    attributes still give the copies, as a loss may need the head's weight.

    None of this applies after `set_reshard_after_backward(False)`, which asks to keep the copies.
    """

    def set_up(self, state: FSDPState) -> None:
        """Initialise our attributes. FSDP2 has made the object, so no constructor of ours runs."""
        self._unit_state = state
        self._trainable: list[bool] = []  # each copy's `requires_grad`, as FSDP2 last set it
        self._hidden_versions: list[int] | None = None  # the copies', while they are hidden
        self._awaits_backward = False

    def end_forward(self) -> None:
        """Free or hide the copies, when the outermost unit's forward pass has ended."""
        if not self.is_unsharded or not self.reshard_after_backward:
            return
        # A reentrant checkpoint turns gradients off for a pass that does train.
        self._awaits_backward |= torch.is_grad_enabled() or inside_autograd_function()
        if not self._awaits_backward:
            self._to_sharded()
        elif self._hidden_versions is None:
            self._hide_copies()

    def unshard(self, async_op: bool = False) -> None:
        if self._hidden_versions is not None and backward_pass_id() is None:
            self._to_sharded()
            self._awaits_backward = True
        elif self._hidden_versions is not None:
            self._unhide_copies()
            self._follow_freezing()
            for record in self.fsdp_params:
                record.to_unsharded()
            self._note_trainable()
        if self._all_gather_result is None and not self.is_unsharded:
            self._before_gather()
        super().unshard(async_op)

    def _before_gather(self) -> None:
        """Called just before an all-gather starts, for a subclass to override."""

    def post_backward(self, *unused: object) -> None:
        if not self._trainable:  # the unit has never run, and FSDP2 would look for its copies
            return
        super().post_backward(*unused)
        # A reentrant checkpoint may run the unit again. FSDP2 would take that for a part of the
        # pass that has just ended, and never reduce its gradients.
        self._unit_state._training_state = TrainingState.IDLE

    def _to_unsharded(self) -> None:
        if self.is_unsharded:
            return
        super()._to_unsharded()
        if not self._trainable:  # FSDP2 gathers into the same objects every time
            self._widen_gradients()
        self._note_trainable()

    def _to_sharded(self) -> None:
        if self._hidden_versions is not None:
            self._unhide_copies()
        if self.is_unsharded:
            self._follow_freezing()
        self._awaits_backward = False
        super()._to_sharded()

    def _widen_gradients(self) -> None:
        """Have the copies' gradients start in `reduce_dtype`.

        FSDP2 would widen a gradient after its first pass, and fail if that is the last.
        """
        if hasattr(self, "_set_unsharded_grad_dtypes"):  # torch 2.16 does this itself
            return
        for record in self.fsdp_params:
            dtype = record.mp_policy.reduce_dtype
            if dtype is not None and record.unsharded_param.is_floating_point():
                record.unsharded_param.grad_dtype = dtype

    def _note_trainable(self) -> None:
        self._trainable = [record.unsharded_param.requires_grad for record in self.fsdp_params]

    def _follow_freezing(self) -> None:
        """Pass a user's change of a copy's `requires_grad` on to the shard. FSDP2 would lose it."""
        for record, was_trainable in zip(self.fsdp_params, self._trainable, strict=True):
            if record.unsharded_param.requires_grad != was_trainable:
                record.sharded_param.requires_grad_(not was_trainable)

    def _hide_copies(self) -> None:
        self._hidden_versions = [writes_to(record.unsharded_param) for record in self.fsdp_params]
        for record in self.fsdp_params:
            record._setattr_on_modules(record.sharded_param)
            record.unsharded_param.__class__ = _HiddenCopy
            for module, name in _places_of(record):
                vars(module)[name] = record.unsharded_param  # found before the module's parameters

    def _unhide_copies(self) -> None:
        versions = self._hidden_versions or []
        self._hidden_versions = None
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


class _HiddenCopy(nn.Parameter):
    """A gathered copy whose version counter sees writes through `.data` too."""

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        torch.autograd.graph.increment_version(self)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def after_forward(unit: FSDPModule, _args: object, output: object) -> None:
    """A unit's forward hook, which follows FSDP2's, even after an error, and ends a root's pass."""
    state = unit._get_fsdp_state()
    for tensor in tensors_within(output):
        if tensor._base is not None and tensor._base.grad_fn is not None:
            _hook_base(tensor, tensor._base, state)
    if backward_pass_id() is not None:
        return
    shared = state._state_ctx
    if state._training_state is TrainingState.FORWARD:  # the pass has raised
        for part in (state, *parameter_groups(state)):
            part._training_state = TrainingState.IDLE
        if shared.iter_forward_root is state:
            shared.iter_forward_root = None
    if shared.iter_forward_root is None:
        for group in (group for one in shared.all_states for group in parameter_groups(one)):
            if isinstance(group, UpToDateParamGroup):
                group.end_forward()


def _hook_base(view: torch.Tensor, base: torch.Tensor, state: FSDPState) -> None:
    """Put FSDP2's backward hook on an output's base too. A view changed in place loses hooks."""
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
    base.register_hook(at_base)


def _places_of(record: FSDPParam) -> list[tuple[nn.Module, str]]:
    """Each module that has the parameter, and its name there."""
    info = record._module_info
    shared = zip(info.shared_modules, info.shared_param_names, strict=True)
    return [(info.module, info.param_name), *shared]
