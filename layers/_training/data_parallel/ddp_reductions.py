"""Making a DDP wrapper sum its gradients after every backward pass, on every replica.

DDP alone averages, only in the first backward pass after a forward pass, and only once that has
reached every parameter that it expects. Here `UndoAverage` turns the average into a sum, and
`Reductions` reduces whichever parameters a pass has reached. A rank that skipped its backward pass
joins the others' reduction when it clips, unscales or steps: see `join_missed_reductions`.
"""

import functools
import math
import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.autograd.graph import Node
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from parallel_state import StateError, _torch_private
from parallel_state._log import log_once

from ..._index import parameters_of

_UNDO_AVERAGE = "parallel_state.undo_average"  # a key in the metadata of an autograd node
KEEPS_SIGN = "_keeps_negative_zero"  # an attribute of a wrapper: whether its sums keep -0.0

_by_wrapper: WeakKeyDictionary[DistributedDataParallel, "Reductions"] = WeakKeyDictionary()
_counts: Counter[str] = Counter()  # of the reductions that this rank has made, by group


class Reductions:
    """Follows the passes through one wrapper, and makes the reductions that DDP would miss."""

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self._wrapper = weakref.ref(wrapper)
        self._group = wrapper.process_group.group_name
        self.accumulators: list[Node] = []  # they change when the trained parameters do
        self.is_prepared = False  # DDP will reduce the next gradients

        self._backward_pass: int | None = None  # the id of the latest
        self._reached: set[int] = set()  # the parameters that the running pass has reached
        self._has_reached_output = False
        self._zeros: list[torch.Tensor] = []  # the parameters that had no gradient to reduce
        self._left_out: set[int] = set()  # by the last pass; a later one may reach them
        self._has_second_graph = False  # made by `create_graph`, and bypassing the outputs

        # The group's count of reductions: at the start, at the last two optimiser steps that
        # followed one, at this wrapper's last reduction, and when each reader last read gradients.
        self._first = self._at_step = self._at_earlier_step = _counts[self._group]
        self._at_reduction = 0
        self._at_read: WeakKeyDictionary[object, int] = WeakKeyDictionary()

        self._has_unreduced_terms = False  # from passes under `no_sync`
        self._is_differentiated = False  # by `torch.autograd.grad`, since the last forward pass
        self._results: list[tuple[weakref.ref[torch.Tensor], int]] = []  # gradients, versions
        self._is_read = True  # since the last reduction
        self._is_edited = False  # by the user, between the last reduction and the first reader
        _by_wrapper[wrapper] = self
        _torch_private.hook_optimizers(_before_step, is_first=True)  # the audit reads gradients
        self.begin(wrapper)

    def begin(self, wrapper: DistributedDataParallel) -> None:
        """Start to follow the parameters of the wrapper's new reducer."""
        for node in self.accumulators:
            UndoAverage.of(node).is_left_out = True
        self._trained = _torch_private.reduced_parameters(wrapper)
        self.accumulators = list(map(accumulator_of, self._trained))
        for index, node in enumerate(self.accumulators):
            hook = UndoAverage.of(node)
            hook.indices[wrapper] = index
            hook.is_left_out = False

    def forget_passes(self) -> None:
        """Forget the passes that the old reducer was prepared for, before it is replaced."""
        self.is_prepared = self._has_second_graph = False
        self._left_out.clear()

    @staticmethod
    def of(wrapper: DistributedDataParallel) -> "Reductions | None":
        """The wrapper's `Reductions`, or None if `data_parallel` did not make it."""
        return _by_wrapper.get(wrapper)

    def after_forward(self, wrapper: DistributedDataParallel, output: object) -> None:
        """Note a forward pass with gradients, and hook its outputs to see the backward pass."""
        if _torch_private.backward_pass_id() is None:  # the last backward pass may have raised
            self._reached.clear()
            self._has_reached_output = False
        self._left_out.clear()
        if not wrapper.require_backward_grad_sync:
            self._has_second_graph = False
            return
        self.is_prepared = True
        self._is_differentiated = False
        for tensor in _torch_private.tensors_within(output):
            base = _torch_private.base_of(tensor)  # a view that is changed in place loses its hooks
            for one in (tensor, base):
                if one is not None and one.grad_fn is not None:
                    one.register_hook(self._at_output)

    def at_parameter(self, wrapper: DistributedDataParallel, index: int, has_term: bool) -> None:
        """Note that a backward pass has reached a parameter, before it adds to `.grad`."""
        self._await_end_of_pass()
        if self.is_prepared and wrapper.find_unused_parameters and not self._reached:
            _torch_private.expect_running_pass(wrapper, self.accumulators)
        self._reached.add(index)
        if self.is_prepared and not has_term:
            self._fill_with_zeros(wrapper, [index])

    def reduce(self, wrapper: DistributedDataParallel) -> None:
        """Reduce outside a backward pass. Earlier sums, being equal on all ranks, stay the same."""
        self._fill_with_zeros(wrapper, range(len(self._trained)))
        _torch_private.reduce_now(wrapper)
        self._count_reduction()
        self._after_reduction(wrapper)

    def _at_output(self, _grad: torch.Tensor) -> None:
        self._await_end_of_pass()
        self._has_reached_output = True
        self._has_second_graph |= torch.is_grad_enabled()

    def _await_end_of_pass(self) -> None:
        if (now := _torch_private.backward_pass_id()) != self._backward_pass:
            self._backward_pass = now
            _torch_private.after_outermost_backward_pass(self._end_pass)

    def _end_pass(self) -> None:
        """Finish the reduction that DDP has begun in this pass, or make one that is due."""
        reached, self._reached = self._reached, set()
        is_due = self._has_reached_output or self._has_second_graph or reached <= self._left_out
        self._has_reached_output = False
        if not reached or (wrapper := self._wrapper()) is None:
            self._is_differentiated = True
            return
        if not self.is_prepared:
            self._has_unreduced_terms = True
            if is_due:
                self.reduce(wrapper)
            return
        if len(reached) < len(self._trained) and not wrapper.find_unused_parameters:
            self._left_out = set(range(len(self._trained))) - reached
            self._fill_with_zeros(wrapper, self._left_out)
            _torch_private.mark_ready(wrapper, self._left_out)
        self._count_reduction()
        # Queued now, this runs after the callback in which DDP waits for its buckets.
        _torch_private.after_backward_pass(functools.partial(self._after_reduction, wrapper))

    def _fill_with_zeros(self, wrapper: DistributedDataParallel, indices: Iterable[int]) -> None:
        """Give zeros to those parameters that have no gradient, unless DDP keeps track of them.

        They are negative zeros, since a sum is -0.0 only if all its terms are. So the reduction
        itself tells whether any replica had a gradient, and only a rank that lacks one must look.
        Where a back end loses the sign, a gradient that is all zeros is taken for none.
        """
        if wrapper.find_unused_parameters:
            return
        for parameter in map(self._trained.__getitem__, indices):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter).neg_()
                self._zeros.append(parameter)

    def _count_reduction(self) -> None:
        self.is_prepared = self._has_unreduced_terms = False
        _counts[self._group] += 1
        self._at_reduction = _counts[self._group]

    def _after_reduction(self, wrapper: DistributedDataParallel) -> None:
        """Drop the zeros that no replica added to, and remember the summed gradients."""
        while self._zeros:
            parameter = self._zeros.pop()
            grad = parameter.grad
            if grad is None or grad.any():
                continue
            if all_negative(grad):
                parameter.grad = None
            elif not vars(wrapper)[KEEPS_SIGN]:
                log_once("The back end's sums lose -0.0, so DDP takes a zero gradient for none.")
                parameter.grad = None
        self._results = [(weakref.ref(g), _torch_private.writes_to(g)) for g in self._gradients()]
        self._is_read = False

    def _gradients(self) -> list[torch.Tensor]:
        return [grad for one in self._trained if (grad := one.grad) is not None]

    def _has_users_gradients(self) -> bool:
        """Whether the program makes gradients without `backward`, and so sums them itself too."""
        results = {reference() for reference, _ in self._results}
        is_assigned = not self._has_unreduced_terms and not results.issuperset(self._gradients())
        return is_assigned or self._is_differentiated

    def _has_missed_pass(self, reader: object) -> bool:
        """Whether this step has had a forward pass, but no reduction by any wrapper."""
        count = _counts[self._group]
        if not self.is_prepared or self._at_read.get(reader, self._first) != count:
            return False
        if self._has_users_gradients():
            return False
        # Readers other than an optimiser may read twice in one step.
        return isinstance(reader, Optimizer) or self._at_step == count or not self._gradients()

    def _join(self, wrapper: DistributedDataParallel, reader: object) -> None:
        """Take part in the reduction in which any replica that had a backward pass is waiting."""
        is_edited = self._is_edited or (
            isinstance(reader, Optimizer) and _torch_private.is_stepped_by_torchs_scaler(reader)
        )
        before = _l1_norm(self._gradients()) if is_edited else None
        self.reduce(wrapper)
        self._is_read = True
        if before is not None and abs(_l1_norm(self._gradients()) - before) > before / 100:
            raise StateError(
                f"Rank {dist.get_rank()} had no backward pass in this step, so it got the other "
                "replicas' gradients only now, after the place where this loop clips, unscales or "
                "changes them. Use layers.clip_grad_norm_() and layers.GradScaler, or run every "
                "backward pass: a batch with no labels can use 0 * output.sum() as its loss."
            )

    def _note_reader(self, reader: object) -> None:
        """Note that `reader` reads the gradients now. An optimiser also ends the step."""
        if not self._is_read:
            self._is_read = True
            self._is_edited = any(
                (grad := reference()) is not None and _torch_private.writes_to(grad) != writes
                for reference, writes in self._results
            )
        self._at_read[reader] = _counts[self._group]
        if isinstance(reader, Optimizer):
            if self._at_step != _counts[self._group]:
                self._at_earlier_step, self._at_step = self._at_step, _counts[self._group]
            self._has_second_graph = self._has_unreduced_terms = False
            self._left_out.clear()


class UndoAverage:
    """A hook that scales each new term of a parameter's gradient, so that DDP's average is a sum.

    A communication hook that sums would sum earlier passes' terms again. This hook is on the node
    that adds to `.grad`, which `torch.autograd.grad` does not run. It also tells `Reductions`.
    """

    def __init__(self) -> None:
        # The parameter's place in each wrapper's reducer.
        self.indices: WeakKeyDictionary[DistributedDataParallel, int] = WeakKeyDictionary()
        self.is_left_out = False  # of DDP, having been frozen
        self.awaits_call = False  # of the model, whose forward hook alone starts the experts' sums

    @classmethod
    def of(cls, node: Any) -> "UndoAverage":
        """The hook of a parameter's accumulator. It has one, however often it is wrapped."""
        if _UNDO_AVERAGE not in node.metadata:
            node.metadata[_UNDO_AVERAGE] = cls()
            node.register_prehook(node.metadata[_UNDO_AVERAGE])
        return node.metadata[_UNDO_AVERAGE]

    def __call__(self, grads: tuple[torch.Tensor | None]) -> tuple[torch.Tensor | None]:
        (grad,) = grads
        wrapper = next(iter(self.indices), None)
        if wrapper is None or (grad is None and self.is_left_out):
            return grads
        if self.awaits_call and grad is not None:
            raise StateError(
                "Experts got a gradient, but what data_parallel() returned was never called, so "
                "nothing would sum it. Call model(...), and not forward() or another method."
            )
        if self.is_left_out and grad is not None:  # from a forward pass before it was frozen
            total = grad.clone(memory_format=torch.contiguous_format)
            dist.all_reduce(total, group=wrapper.process_group)
            return (total,)
        for one, index in self.indices.items():
            _by_wrapper[one].at_parameter(one, index, has_term=grad is not None)
        return grads if grad is None else (grad * wrapper.process_group.size(),)


def join_missed_reductions(
    reader: object, parameters: Iterable[torch.Tensor], *, may_join: bool = True
) -> None:
    """If this rank skipped its backward pass, join the reduction in which other replicas wait.

    Whatever reads the gradients of `parameters` calls this first.

    Args:
        reader: The optimiser, scaler or function that reads the gradients in every step.
        may_join: False if the backward pass may be yet to come.
    """
    if not _by_wrapper:
        return
    held = set(parameters)
    live = list(_by_wrapper.items())[::-1]  # as a first backward pass is likely to reach them
    read = [one for _, one in live if not held.isdisjoint(one._trained)]
    missed = [one for one in read if may_join and one._has_missed_pass(reader)]
    since = {one._group: one._at_earlier_step for one in missed}
    # Other replicas presumably reduce what they did in the last step, and in that order.
    for wrapper, one in sorted(live, key=lambda pair: pair[1]._at_reduction):
        is_in_use = one in missed or one._at_reduction > since.get(one._group, math.inf)
        if is_in_use and one.is_prepared and accumulators_of(wrapper) == one.accumulators:
            one._join(wrapper, reader)
    for one in read:
        one._note_reader(reader)


def all_negative(zeros: torch.Tensor) -> torch.Tensor:
    """Whether every element of a tensor of zeros is -0.0."""
    return torch.real(zeros).signbit().all()


def accumulators_of(wrapper: DistributedDataParallel) -> list[Node]:
    return list(map(accumulator_of, _torch_private.reduced_parameters(wrapper)))


def accumulator_of(parameter: torch.Tensor) -> Node:
    """The autograd node that adds to the parameter's `.grad`, on which DDP has its hook."""
    return torch.autograd.graph.get_gradient_edge(parameter).node


@_torch_private.never_compiled
def _before_step(optimizer: Optimizer, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
    if _torch_private.backward_pass_id() is None:
        has_closure = any(map(callable, (*args, *kwargs.values())))
        join_missed_reductions(optimizer, parameters_of(optimizer), may_join=not has_closure)


def _l1_norm(gradients: list[torch.Tensor]) -> float:
    return sum(float(grad.abs().sum(dtype=torch.float32)) for grad in gradients)
