"""An FSDP2 parameter group whose replicas may use different parameters and microbatch counts.

Each unit has a hidden parameter, its header, which travels in FSDP2's own collectives. It tells the
replicas each other's unit, number of microbatches and used parameters.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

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
from .distributed import members_of
from .fsdp import parameter_groups
from .fsdp_copies import UpToDateParamGroup
from .kernels import assert_on_device
from .modules import tensors_within

_BITS = 16  # of a number in a header, one to a column, so that every dtype holds them exactly
_UNIT = slice(0, _BITS)
_COUNT = slice(_BITS, 2 * _BITS)
_USES = 2 * _BITS  # the first column of the parameters' flags, in a header's gradient

_GATHER, _REDUCE, _READ = range(3)  # what a replica is about to do
_ACTIONS = ("gather {}", "reduce the gradients of {}", "clip or unscale the gradients")

_SAME_PASSES = (
    "Under FSDP2 every replica must run the same passes. For different numbers of microbatches, "
    "use Pipeline. Never skip a backward pass: a batch with no labels can use 0 * output.sum() as "
    "its loss."
)
_SAME_UNITS = (
    "Choose units= so that every replica runs each unit, with the branches inside it, or use DDP."
)
_DIFFERENT_UNITS = (
    "Replicas ran different FSDP2 units at the same point of a pass, so one unit's weights or "
    f"gradients were mixed with another's. {_SAME_UNITS}"
)
_DIFFERENT_STEPS = (
    "One of {} has skipped a step, or has run more microbatches than another, so gradients of "
    f"different steps were added up. {_SAME_PASSES} {how_to_allow('settings')}"
)


class UnitHeader(nn.Module):
    """The module of a unit's header, a parameter that FSDP2 holds and the model does not.

    Each rank's shard is one row. Its values are gathered with the weights, and give the unit's
    number and the rank's count of microbatches. Its gradient is summed with the weights', and has
    the bits of the unit's number, their complements, and a flag for each parameter that was used.
    In the gradient, the number's last bit is instead the parity of the unit's optimiser steps.
    """

    def __init__(self, number: int, parameters: list[nn.Parameter], mesh: DeviceMesh) -> None:
        super().__init__()
        self.number = number
        self.ranks = name_ranks(mesh.mesh.flatten().tolist())
        width = _USES + _BITS * ceil_div(len(parameters), _BITS)  # keeps later tensors aligned
        rows = [_bits_of(number) + [0] * (width - _BITS)] * mesh.size(mesh.ndim - 1)
        self.rows = nn.Parameter(torch.tensor(rows, dtype=torch.float32, device=mesh.device_type))


class CollectiveObserver(Protocol):
    """Follows a unit's collectives, so that a replica with fewer microbatches can repeat them."""

    def launched(self, repeat: Callable[[], None], /) -> None:
        """A collective has started. `repeat` starts another like it, with no data."""

    def gathered(self, counts: torch.Tensor, /) -> None:
        """An all-gather has brought each rank's count of microbatches, as a row of bits."""


class ReplicatedParamGroup(UpToDateParamGroup):
    """FSDP2's parameter group, which reduces every trainable parameter on every replica.

    FSDP2 alone lays the gradients that a rank has end to end, and adds up whatever lies at the same
    place. Here a missing gradient counts as zeros, and is dropped again if no replica had it. Only
    a rank that lacks one must read the header's flags, so the others never wait for the device.
    """

    observer: CollectiveObserver | None = None

    def attach(self, header: UnitHeader) -> None:
        """Tell the group, after `set_up`, which of its parameters is the header."""
        (self._header,) = (one for one in self.fsdp_params if one._module_info.module is header)
        self._records = [one for one in self.fsdp_params if one is not self._header]
        self._number = header.number
        self.mesh_dim_names = self.mesh_info.mesh.mesh_dim_names or ()
        self._parity = 0  # of the optimiser's steps
        self._has_trained = False  # since the last of them
        self._has_real_peers = not IS_SIMULATED and dist.get_backend() != "fake"
        self._different_steps = _DIFFERENT_STEPS.format(header.ranks)
        self._count = 0  # of microbatches, as it stands in the header
        self._flags: dict[int, tuple[object, torch.Tensor]] = {}  # the last of each parity
        self._input_nodes: weakref.WeakSet[Any] = weakref.WeakSet()
        self.forget_passes()

    def forget_passes(self) -> None:
        """Drop what is known of the gradients since the last reduction that was completed."""
        self._is_due = False  # a reduction, even if this rank has no gradient
        self._used: set[int] = set()
        self._zeroed: set[int] = set()  # those that had no gradient before they got zeros
        self._header.sharded_param.grad = None

    def begin_call(self, observer: CollectiveObserver, count: int) -> None:
        """Start `count` microbatches, whose collectives will not depend on earlier passes."""
        self.observer = observer
        self._to_sharded()
        self._post_forward_indices.clear()  # by which a backward pass would prefetch
        getattr(self.comm_ctx, "post_forward_order", []).clear()
        if count != self._count:
            self._count = count
            bits = torch.tensor(_bits_of(count), device="cpu")
            self._header._sharded_param_data[_COUNT].copy_(bits, non_blocking=True)

    def holds_any(self, shards: set[torch.Tensor]) -> bool:
        """Whether any of `shards` is a parameter of this group."""
        return any(record.sharded_param in shards for record in self._records)

    def count_step(self, *, is_compared: bool) -> None:
        """Count an optimiser's step. Several steps after one backward pass count as one."""
        self._parity ^= self._has_trained and is_compared
        self._has_trained = False

    def check_order(
        self, action: int = _READ, wait: Callable[[dist.Work], object] = lambda work: work.wait()
    ) -> None:
        """On a CPU, raise on all replicas unless they are about to take the same `action`.

        Gloo would abort the process, or hang. The check is a small all-gather, for which `wait`
        waits. On a GPU it would make the host wait, so it is left out there.
        """
        if self.device.type != "cpu" or not self._has_real_peers:
            return
        groups = [self._all_gather_process_group]
        if self._is_hsdp and action != _GATHER and self.all_reduce_grads:
            groups.append(self._all_reduce_process_group)
        number = 0 if action == _READ else self._number
        own = torch.tensor([action, number], device="cpu")
        for group in (one for one in groups if one.size() > 1):
            rows = [torch.empty_like(own) for _ in range(group.size())]
            work = group.allgather([rows], [own])
            try:
                wait(work)
            except RuntimeError as error:  # it keeps its type, by which callers know a lost rank
                intent = self._describe(action, number)
                error.args = (f"{error}\nThis rank was about to {intent}. {_SAME_PASSES}",)
                raise
            self._require_same_action(group, rows)

    def _require_same_action(self, group: dist.ProcessGroup, rows: list[torch.Tensor]) -> None:
        by_action = defaultdict(list)
        for rank, row in zip(members_of(group), rows, strict=True):
            by_action[tuple(row.tolist())].append(rank)
        if len(by_action) > 1:
            places = "; ".join(
                f"{name_ranks(ranks)} to {self._describe(*row)}" for row, ranks in by_action.items()
            )
            raise AgreementError(
                f"Replicas ran different FSDP2 units or passes. Their next actions: {places}. "
                f"{_SAME_PASSES} {_SAME_UNITS}"
            )

    def _describe(self, action: int, number: int) -> str:
        for state in self._unit_state._state_ctx.all_states:
            for group in parameter_groups(state):
                if getattr(group, "_number", None) == number:
                    return _ACTIONS[action].format(group._module_fqn or "the outermost unit")
        return _ACTIONS[action].format("another unit")

    def lazy_init(self) -> None:
        """Cast the header first: FSDP2 wants one dtype, and a cast of the model misses it."""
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
            self.observer.launched(self._gather_without_data)

    def _before_gather(self) -> None:
        self.check_order(_GATHER)

    def wait_for_unshard(self) -> None:
        was_pending = self._all_gather_result is not None
        super().wait_for_unshard()
        is_in_backward = self._training_state is TrainingState.PRE_BACKWARD  # the reduction checks
        if was_pending and self._has_real_peers and not is_in_backward:
            rows = self._header.unsharded_param.detach()
            _require((rows[:, _UNIT] == rows[0, _UNIT]).all(), _DIFFERENT_UNITS)
            if self.observer is not None:
                self.observer.gathered(rows[:, _COUNT])

    def pre_backward(self, *args: Any) -> None:
        self._is_due = True
        super().pre_backward(*args)

    def post_backward(self, *unused: object) -> None:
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
        """Check the header's summed gradient, and drop the zeros that no replica added to."""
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
        """Remember the autograd node that FSDP2 puts on the unit's inputs in each forward pass."""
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
        """Fill in missing gradients, if a reduction is due. Returns shards that may be unused."""
        copies = [record.unsharded_param for record in self._records]
        uses = [
            copy.grad is not None or record.unsharded_accumulated_grad is not None
            for record, copy in zip(self._records, copies, strict=True)
        ]
        if not any(uses) and not (self._is_due and any(copy.requires_grad for copy in copies)):
            return []
        self.check_order(_REDUCE)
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
        if not self._is_due:
            self._accumulate_header_too()
        if self.observer is not None:
            self.observer.launched(self._reduce_without_data)
        return [self._records[index].sharded_param for index in self._zeroed - self._used]

    def _accumulate_header_too(self) -> None:
        """Have the header's sum added to zeros, if the weights' are added to earlier gradients.

        Otherwise it would be a view of the reduction's result, and keep that until the pass ends.
        """
        header: Any = self._header.sharded_param
        if header.grad is None and any(one.sharded_param.grad is not None for one in self._records):
            header.grad = self._header.to_sharded_dtensor(torch.zeros_like(header._local_tensor))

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

    def _gather_without_data(self) -> None:
        if not self.is_unsharded:  # if it is gathered, the other replicas do not gather either
            self.unshard()
            self.wait_for_unshard()
            self._to_sharded()

    def _reduce_without_data(self) -> None:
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
    """Suspend the hooks that FSDP2 calls on shards after a reduction. One may step an optimiser."""
    tables = [table for shard in shards if (table := shard._post_accumulate_grad_hooks)]
    contents = [dict(table) for table in tables]
    for table in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in zip(tables, contents, strict=True):
            table.update(hooks)
