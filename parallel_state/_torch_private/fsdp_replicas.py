"""An FSDP2 parameter group whose replicas may use different parameters and microbatch counts.

Importing this module imports FSDP2, which is slow.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState

from .._allow import how_to_allow
from .._errors import AgreementError
from .._simulation import IS_SIMULATED
from .._validation import ceil_div, name_ranks
from .autograd import backward_pass_id
from .fsdp_copies import FreshParamGroup
from .fsdp_order import GATHER, READ, REDUCE, SAME_PASSES, SAME_UNITS, require_same_action
from .kernels import assert_on_device
from .wrappers import parameter_groups, tensors_within

_BITS = 16  # of a number in a header, one to a column, so that every dtype holds them exactly
_UNIT = slice(0, _BITS)
_COUNT = slice(_BITS, 2 * _BITS)
_USES = 2 * _BITS  # the first column of the parameters' flags, in a header's gradient

_DIFFERENT_UNITS = (
    "Replicas ran different FSDP2 units at the same point of a pass, so one unit's weights or "
    f"gradients were mixed with another's. {SAME_UNITS}"
)
_DIFFERENT_STEPS = (
    "One of {} has skipped a step, or has run more microbatches than another, so gradients of "
    f"different steps were added up. {SAME_PASSES} {how_to_allow('settings')}"
)


class Header(nn.Module):
    """A hidden parameter of a unit, through which replicas talk in FSDP2's own collectives.

    Each rank's shard is one row. Its values are gathered with the weights, and give the unit's
    number and the rank's count of microbatches. Its gradient is summed with theirs, and has the
    bits of the unit's number, their complements, and a flag for each parameter that was used. There
    the last bit says instead whether the unit has had an odd number of optimiser steps.
    """

    def __init__(self, number: int, parameters: list[nn.Parameter], mesh: DeviceMesh) -> None:
        super().__init__()
        self.number = number
        self.ranks = name_ranks(mesh.mesh.flatten().tolist())
        width = _USES + _BITS * ceil_div(len(parameters), _BITS)  # keeps later tensors aligned
        rows = [_bits_of(number) + [0] * (width - _BITS)] * mesh.size(mesh.ndim - 1)
        self.rows = nn.Parameter(torch.tensor(rows, dtype=torch.float32, device=mesh.device_type))

    @contextmanager
    def inside(self, unit: nn.Module) -> Iterator[None]:
        """Around `fully_shard`, which then keeps it for good. The model does not."""
        unit.add_module("_fsdp_header", self)
        try:
            yield
        finally:
            del unit._modules["_fsdp_header"]


class ReplicatedParamGroup(FreshParamGroup):
    """FSDP2's parameter group, which reduces every trainable parameter on every replica.

    FSDP2 alone lays the gradients that a rank has end to end, and adds up whatever lies at the same
    place. Here a missing gradient counts as zeros, and is dropped again if no replica had it. Only
    a rank that lacks one must ask, so others never wait for the device.

    Attributes:
        observer: If set, its `gathered` gets each rank's count of microbatches, and its `launched`
            gets a function that repeats each collective, for a replica that has no more data.
    """

    observer: Any = None

    def attach(self, header: Header) -> None:
        """Call it after `set_up`."""
        (self._header,) = (one for one in self.fsdp_params if one._module_info.module is header)
        self._records = [one for one in self.fsdp_params if one is not self._header]
        self._number = header.number
        self._parity = 0  # of the optimiser's steps
        self._has_trained = False  # since the last of them
        self._has_real_peers = not IS_SIMULATED and dist.get_backend() != "fake"
        self._different_steps = _DIFFERENT_STEPS.format(header.ranks)
        self._count = 0
        self._flags: dict[int, tuple[Any, torch.Tensor]] = {}  # the last of each parity
        self._input_nodes: weakref.WeakSet[Any] = weakref.WeakSet()
        self.forget_passes()

    def forget_passes(self) -> None:
        """Drop what is known of the gradients since the last reduction that was completed."""
        self._is_due = False
        self._used: set[int] = set()
        self._zeroed: set[int] = set()  # which had no gradient before they got zeros
        self._header.sharded_param.grad = None

    def begin_call(self, observer: Any, count: int) -> None:
        """Start `count` microbatches, whose collectives owe nothing to earlier passes."""
        self.observer = observer
        self._to_sharded()
        self._post_forward_indices.clear()  # by which a backward pass would prefetch
        getattr(self.comm_ctx, "post_forward_order", []).clear()
        if count != self._count:
            self._count = count
            bits = torch.tensor(_bits_of(count), device="cpu")
            self._header._sharded_param_data[_COUNT].copy_(bits, non_blocking=True)

    def holds_any(self, shards: set[torch.Tensor]) -> bool:
        """Whether one of these parameters is the unit's."""
        return any(record.sharded_param in shards for record in self._records)

    def count_step(self, *, is_compared: bool) -> None:
        """An optimiser steps. Several that do so after one backward pass count once."""
        self._parity ^= self._has_trained and is_compared
        self._has_trained = False

    def announce(self, action: int = READ, wait: Callable[[Any], object] | None = None) -> None:
        """On a CPU, raise unless the other replicas are about to do the same."""
        if self.device.type != "cpu" or not self._has_real_peers:
            return
        groups = [self._all_gather_process_group]
        if self._is_hsdp and action != GATHER and self.all_reduce_grads:
            groups.append(self._all_reduce_process_group)
        number = 0 if action == READ else self._number
        for group in groups:
            if group.size() > 1:
                require_same_action(group, action, number, self._name_of, wait)

    def _name_of(self, number: int) -> str:
        unit: Any = self.modules[0]
        for state in unit._get_fsdp_state()._state_ctx.all_states:
            for group in parameter_groups(state):
                if getattr(group, "_number", None) == number:
                    return group._module_fqn or "the outermost unit"
        return "another unit"

    def lazy_init(self) -> None:
        """FSDP2 wants one dtype in all that trains, and a cast of the model misses the header."""
        shards = [record.sharded_param for record in self._records]
        floats = [shard for shard in shards if shard.is_floating_point()]
        like = next((shard for shard in floats if shard.requires_grad), floats[0])
        if self.is_sharded and self._header.sharded_param.dtype != like.dtype:
            with torch.inference_mode(False):
                self._header._module_info.module.to(like.dtype)
                self._header.reset_sharded_param()
        super().lazy_init()

    def unshard(self, async_op: bool = False) -> None:
        was_pending = self._all_gather_result is not None
        super().unshard(async_op)
        if self.observer is not None and not was_pending and self._all_gather_result is not None:
            self.observer.launched(self._gather_idly)

    def _before_gather(self) -> None:
        self.announce(GATHER)

    def wait_for_unshard(self) -> None:
        was_pending = self._all_gather_result is not None
        super().wait_for_unshard()
        is_in_backward = self._training_state is TrainingState.PRE_BACKWARD  # its sums will tell
        if was_pending and self._has_real_peers and not is_in_backward:
            rows = self._header.unsharded_param.detach()
            _require((rows[:, _UNIT] == rows[0, _UNIT]).all(), _DIFFERENT_UNITS)
            if self.observer is not None:
                self.observer.gathered(rows[:, _COUNT])

    def pre_backward(self, *args: Any) -> None:
        self._is_due = True
        super().pre_backward(*args)

    def post_backward(self, *unused: Any) -> None:
        if not self.reduce_grads or not self._trainable:
            super().post_backward(*unused)
        elif self._has_more_uses():  # autograd gives no gradient before the last
            self.reduce_grads = False
            try:
                super().post_backward(*unused)
            finally:
                self.reduce_grads = True
        else:
            with _without_hooks(self._fill_gradients()):
                super().post_backward(*unused)

    def finalize_backward(self) -> None:
        super().finalize_backward()
        grad: Any = self._header.sharded_param.grad
        if grad is None:
            return
        (sums,) = grad._local_tensor
        unsure = sorted(self._zeroed - self._used)
        self.forget_passes()
        if self._has_real_peers:
            are_equal = ~sums[:_USES].view(2, _BITS).bool().all(0)  # a bit, or its complement
            _require(are_equal[:-1].all(), _DIFFERENT_UNITS)
            _require(are_equal[-1], self._different_steps)
        uses = sums[_USES:].tolist() if unsure and self._has_real_peers else None
        for index in unsure:
            shard = self._records[index].sharded_param
            if uses is None or not uses[index]:
                shard.grad = None
                continue
            for hook in list((shard._post_accumulate_grad_hooks or {}).values()):
                hook(shard)

    def _register_post_backward_hook(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """FSDP2 calls this in each forward pass, to put its node on the inputs."""
        # While gradients add up, another replica's may be the only ones.
        self._is_due |= torch.is_grad_enabled() and not self.reduce_grads
        args, kwargs = super()._register_post_backward_hook(args, kwargs)
        for tensor in tensors_within((args, kwargs)):
            if getattr(tensor.grad_fn, "param_group", None) is self:
                self._input_nodes.add(tensor.grad_fn)
        return args, kwargs

    def _has_more_uses(self) -> bool:
        """Whether the running backward pass has yet to leave another of the unit's calls."""
        node: Any = torch._C._current_autograd_node()
        if len(self._input_nodes) < 2 or getattr(node, "param_group", None) is not self:
            return False
        now = node.last_pass = backward_pass_id()
        pending = (one for one in self._input_nodes if getattr(one, "last_pass", None) != now)
        return any(map(torch._C._will_engine_execute_node, pending))

    def _fill_gradients(self) -> list[torch.Tensor]:
        """Give all that trains a gradient, if a reduction is due. Returns the shards in doubt."""
        copies = [record.unsharded_param for record in self._records]
        uses = [
            copy.grad is not None or record.unsharded_accumulated_grad is not None
            for record, copy in zip(self._records, copies, strict=True)
        ]
        if not any(uses) and not (self._is_due and any(copy.requires_grad for copy in copies)):
            return []
        self.announce(REDUCE)
        self._has_trained = True
        self._is_due = self._is_hsdp and not self.all_reduce_grads  # a later pass must finish it
        for index, (record, copy) in enumerate(zip(self._records, copies, strict=True)):
            if uses[index]:
                self._used.add(index)
            elif copy.requires_grad:
                dtype = copy.grad_dtype or copy.dtype
                copy.grad = torch.zeros(copy.shape, dtype=dtype, device=copy.device)
                if record.sharded_param.grad is None:
                    self._zeroed.add(index)
        self._header.unsharded_param.grad = self._flags_of(uses)
        if self.observer is not None:
            self.observer.launched(self._reduce_idly)
        return [self._records[index].sharded_param for index in self._zeroed - self._used]

    def _flags_of(self, uses: list[bool]) -> torch.Tensor:
        """The header's gradient. Every row is the same, as each rank gets the sum of one."""
        rows = self._header.unsharded_param
        dtype = rows.grad_dtype or rows.dtype
        meaning, flags = self._flags.get(self._parity, (None, None))
        if flags is None or meaning != (uses, dtype):
            bits = [*_bits_of(self._number)[:-1], self._parity]
            values = bits + [1 - bit for bit in bits] + uses
            values += [0] * (rows.shape[1] - len(values))
            row = torch.tensor(values, dtype=dtype, device="cpu")
            flags = row.to(rows.device, non_blocking=True).repeat(len(rows), 1)
            self._flags[self._parity] = (uses, dtype), flags
        return flags

    def _gather_idly(self) -> None:
        if not self.is_unsharded:  # or so it is on the other replicas
            self.unshard()
            self.wait_for_unshard()
            self._to_sharded()

    def _reduce_idly(self) -> None:
        self._is_due = True
        self.post_backward()


def _bits_of(number: int) -> list[int]:
    return [number >> place & 1 for place in range(_BITS)]


def _require(condition: torch.Tensor, message: str) -> None:
    if not condition.is_cpu:
        assert_on_device(condition, message[:254])  # torch takes no more
    elif not condition:
        raise AgreementError(message)


@contextmanager
def _without_hooks(shards: list[torch.Tensor]) -> Iterator[None]:
    """FSDP2 calls each shard's hooks after its reduction, and one may be an optimiser's step."""
    tables = [table for shard in shards if (table := shard._post_accumulate_grad_hooks)]
    contents = [dict(table) for table in tables]
    for table in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in zip(tables, contents, strict=True):
            table.update(hooks)
