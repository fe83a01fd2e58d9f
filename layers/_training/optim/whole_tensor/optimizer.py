"""`WholeTensorOptimizer`: running an optimiser that needs whole tensors on a sharded model."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT, StateDict

from parallel_state import ArgumentError, StateError, _torch_private

from ...._checks.audit import register_model
from ...._index import Entry, Model, ModelIndex, OptimizerOfMasters, settings_of
from .masters import DTYPES, MasterExchange
from .plan import OwnerPlanner, ParameterShard

_STAGE = "tp_dp_cp"
_STEP = "WholeTensorOptimizer.step()"
_NOT_SETTINGS = ("params", "param_names")

_Group = dict[str, Any]  # a parameter group, as torch has it


class WholeTensorOptimizer(OptimizerOfMasters):
    """Runs any torch optimiser on whole tensors, so that it takes one process's step on any layout.

    Muon, Adafactor and LAMB need this: on a shard, they compute another update. Each tensor, and
    each expert in a stack, has one owner among the ranks of its stage, which keeps its fp32 master
    and its state. A step sends the gradient there, and the new weight back. Every rank of the
    stage makes one, after `data_parallel`, and calls `step` once the gradients are reduced.

    A fused weight, such as QKV or a gated MLP's, is one matrix, as in one process. If you change a
    weight, its new value replaces the master, so loading weights needs no further call. Schedulers
    and `add_param_group` work. Closures, LBFGS, and edits to `state` or to a group's "params" are
    refused.

    During a step, an owner holds the whole gradients of its tensors. Each rank also needs buffers
    for a few buckets, however many ranks there are. A bucket has up to 16M elements of each owner,
    or one tensor if that is larger.

    Torch's Muon iterates in bf16, which magnifies differences in the last bit of a gradient. So its
    runs on different layouts drift apart sooner than SGD's.

    Example:
        matrices = [p for p in model.parameters() if p.dim() == 2]
        optimizer = layers.WholeTensorOptimizer(model, torch.optim.Muon, matrices, lr=0.02)

    Args:
        model: A module, a list of pipeline chunks, or their DDP or FSDP2 wrappers.
        optimizer_class: An optimiser class. It must update each tensor from that tensor's gradient
            and state alone.
        params: Parameters of the model, or groups of them, as for any optimiser. By default all.
        defaults: The keywords of `optimizer_class`, such as `lr`.
    """

    def __init__(
        self,
        model: Model,
        optimizer_class: Callable[..., Optimizer],
        params: ParamsT | None = None,
        **defaults: object,
    ) -> None:
        index = ModelIndex(model)
        index.require_layout("WholeTensorOptimizer()")
        self._chunks = index.chunks
        self._masters = {}
        self._planned: list[set[torch.Tensor]] = []  # the parameters of each group
        register_model(index)
        self._exchange = MasterExchange(index.coordinates)
        self._planner = OwnerPlanner(self._exchange.rank)

        name = getattr(optimizer_class, "__name__", type(optimizer_class).__name__)
        settings: dict[str, object] = {"optimizer_class": name}
        with index.peers(_STAGE).agreeing("WholeTensorOptimizer()", settings):
            _check_class(optimizer_class)
            index.require_memory("WholeTensorOptimizer()")
            super().__init__(_groups_in(params, index), {})
            _refuse_repeats(self.param_groups)
            settings["the number of groups"] = len(self.param_groups)
            shards = self._local_shards(index, first_group=0)
        groups = self._make_masters(index, shards, first_group=0)

        settings = {}
        with index.peers(_STAGE).agreeing("WholeTensorOptimizer()", settings):
            self._inner = _build(optimizer_class, groups, defaults)
            self.defaults = self._inner.defaults
            self.state = _InaccessibleState()  # type: ignore[assignment]
            _copy_settings(self._inner, self)
            settings.update(self._shared_settings())

    def add_param_group(self, param_group: _Group) -> None:
        """Add a group of parameters, as for any optimiser. Every rank of the stage calls it.

        Args:
            param_group: Its "params", and any settings of its own.
        """
        if not hasattr(self, "_inner"):  # torch's constructor adds the first groups
            _add_group_quickly(self, param_group)
            return
        index = ModelIndex(self._chunks)
        number = len(self.param_groups)
        try:
            with index.peers(_STAGE).agreeing("add_param_group()"):
                super().add_param_group(param_group)
                shards = self._local_shards(index, first_group=number)
            (group,) = self._make_masters(index, shards, first_group=number)
        except Exception:
            del self.param_groups[number:]
            raise
        self._inner.add_param_group(group)

    @_torch_private.never_compiled
    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update every parameter that has a gradient.

        Args:
            closure: Refused, as each owner would call it as often as its own tensors need.
        """
        if closure is not None:
            raise ArgumentError(
                "WholeTensorOptimizer takes no closure, since the ranks own different tensors and "
                "would call it apart. Run the forward and backward passes, and then step()."
            )
        self._refuse_edits()
        index = ModelIndex(self._chunks)
        stage = index.peers(_STAGE)
        with stage.step_call(_STEP, agree_first=True):
            _copy_settings(self, self._inner)
            active = self._exchange.gather()
            failure = None
            try:
                self._inner.step()
            except Exception as error:  # the other ranks must be told
                failure = error
            finally:
                self._inner.zero_grad()
            if stage.any(failure is not None):
                stage.agree(_STEP, failure=failure)
            _copy_settings(self._inner, self)
            self._exchange.scatter(active)

    def state_dict(self) -> StateDict:
        """Return the masters and the optimiser state that this rank owns.

        The result fits only this rank of this layout. `save_checkpoint` stores them for any layout.
        """
        _copy_settings(self, self._inner)
        return {**self._inner.state_dict(), "masters": self._named_masters()}

    @torch.no_grad()
    def load_state_dict(self, state_dict: StateDict) -> None:
        """Restore what `state_dict` gave on this rank of this layout.

        Args:
            state_dict: A result of `state_dict()`.
        """
        masters = self._named_masters()
        saved = state_dict.get("masters", {})
        if list(saved) != list(masters):
            raise ArgumentError(
                f"The state is of {list(saved)[:3]}, but this rank owns {list(masters)[:3]}. A "
                "state_dict() fits only the rank and layout that gave it: use save_checkpoint()."
            )
        self._inner.load_state_dict({key: state_dict[key] for key in ("state", "param_groups")})
        _copy_settings(self._inner, self)
        for name, master in masters.items():
            master.copy_(saved[name])

    def __getstate__(self) -> dict[str, object]:
        # An LR scheduler has patched `step` on this object. A copy's would step the original.
        return {key: value for key, value in vars(self).items() if key != "step"}

    def _entries(self, index: ModelIndex, first_group: int = 0) -> list[Entry]:
        """The entries of the parameters in the groups from `first_group` on, in order."""
        entries = {entry.tensor: entry for entry in index.parameters}
        parameters = [p for group in self.param_groups[first_group:] for p in group["params"]]
        for parameter in parameters:
            if parameter not in entries:
                error = StateError if hasattr(self, "_inner") else ArgumentError
                raise error(
                    f"The optimiser has a parameter of shape {tuple(parameter.shape)} that is not "
                    "in the model. Pass every chunk, and make the optimiser after data_parallel() "
                    "and anything else that replaces parameters."
                )
        return [entries[parameter] for parameter in parameters]

    def _local_shards(self, index: ModelIndex, first_group: int) -> dict[str, ParameterShard]:
        """Describe this rank's shard of every parameter, also of those that are in no group.

        The other ranks then see which parameters this one has left out.
        """
        for entry in self._entries(index, first_group):
            if entry.tensor.dtype not in DTYPES and entry.tensor.requires_grad:
                raise ArgumentError(
                    f"{entry.name} is {entry.tensor.dtype}, but masters are real numbers. Give it "
                    "to another optimiser."
                )
        groups = list(enumerate(self.param_groups))[first_group:]
        numbers = {p: number for number, group in groups for p in group["params"]}
        entries = [entry for entry in index.parameters if entry.tensor.dtype in DTYPES]
        shards = {e.name_in_stage: ParameterShard.of(e, numbers.get(e.tensor)) for e in entries}
        if len(shards) < len(entries):
            index.require_unique_names()
        return shards

    @torch.no_grad()
    def _make_masters(
        self, index: ModelIndex, shards: dict[str, ParameterShard], first_group: int
    ) -> list[_Group]:
        """Choose owners for the groups from `first_group` on. Returns those groups, of masters."""
        by_rank = index.peers(_STAGE).all_gather(shards)
        units = self._planner.plan(by_rank, self._exchange.replica_groups())
        parameters = {entry.name_in_stage: entry.tensor for entry in index.parameters}
        groups = [{**_settings_in(group), "params": []} for group in self.param_groups]
        for unit, master in self._exchange.add(units, parameters):
            self._masters.setdefault(parameters[unit.label], []).append(master)
            groups[unit.group]["params"].append(master.tensor)
        self._planned = [set(group["params"]) for group in self.param_groups]
        return groups[first_group:]

    def _refuse_edits(self) -> None:
        if [set(group["params"]) for group in self.param_groups] != self._planned:
            raise StateError(
                "The parameters in WholeTensorOptimizer's groups have been changed, but their "
                "owners have been chosen. Use add_param_group(), or make a new optimiser."
            )
        if not isinstance(self.state, _InaccessibleState):
            _InaccessibleState().refuse()

    def _shared_settings(self) -> dict[str, str]:
        """The settings that all ranks must agree on.

        A group of which this rank owns nothing is left out, as a counter in it would stand still.
        """
        return {
            f"{key} of the optimiser's group {number}": str(value)
            for number, group in enumerate(self.param_groups)
            if self._inner.param_groups[number]["params"]
            for key, value in settings_of(group).items()
        }

    def _named_masters(self) -> dict[str, torch.Tensor]:
        return {
            entry.name_in_stage + ("" if expert is None else f"[{expert.number}]"): tensor.detach()
            for entry in self._entries(ModelIndex(self._chunks))
            for tensor, expert in self._masters.get(entry.tensor, [])
        }


class _InaccessibleState(dict[object, object]):
    """The optimiser's `state`. It raises, so that code which edits it does not fail in silence."""

    def refuse(self, *_args: object) -> NoReturn:
        raise StateError(
            "WholeTensorOptimizer keeps each tensor's state on one rank, and none in .state. Read "
            "it with state_dict(), and to reset it make a new optimiser."
        )

    clear = pop = __missing__ = __setitem__ = __delitem__ = refuse


def _check_class(optimizer_class: object) -> None:
    if isinstance(optimizer_class, Optimizer) or not callable(optimizer_class):
        raise ArgumentError(
            f"optimizer_class is an instance of {type(optimizer_class).__name__}. Pass a class, "
            "such as torch.optim.Muon, and its settings as keywords."
        )
    if isinstance(optimizer_class, type) and issubclass(optimizer_class, torch.optim.LBFGS):
        raise ArgumentError(
            "LBFGS needs a closure, and takes all tensors as one vector, so no rank can step its "
            "own. Use an optimiser that updates each tensor on its own."
        )


def _add_group_quickly(optimizer: Optimizer, group: _Group) -> None:
    """Torch's `add_param_group`, without its search of all other groups for the same parameters.

    With a group for each parameter, those searches make an optimiser's constructor quadratic.
    """
    groups = optimizer.param_groups
    optimizer.param_groups = groups[:1]  # all groups must have names if the first has
    try:
        Optimizer.add_param_group(optimizer, group)
        groups.append(optimizer.param_groups[-1])
    finally:
        optimizer.param_groups = groups


def _refuse_repeats(groups: list[_Group]) -> None:
    first_groups: dict[torch.Tensor, int] = {}
    for number, group in enumerate(groups):
        for parameter in group["params"]:
            if (first := first_groups.setdefault(parameter, number)) != number:
                raise ArgumentError(
                    f"A parameter of shape {tuple(parameter.shape)} appears in more than one "
                    f"parameter group: {first} and {number}. Leave it in one."
                )


def _build(optimizer_class: Any, groups: list[_Group], defaults: dict[str, object]) -> Optimizer:
    """`optimizer_class(groups, **defaults)`, for groups that have no parameter in common."""
    has_torchs = getattr(optimizer_class, "add_param_group", None) is Optimizer.add_param_group
    if not has_torchs or optimizer_class.__new__ is not object.__new__:
        return optimizer_class(groups, **defaults)
    optimizer = object.__new__(optimizer_class)
    optimizer.add_param_group = partial(_add_group_quickly, optimizer)
    optimizer.__init__(groups, **defaults)
    del optimizer.add_param_group
    return optimizer


def _groups_in(params: ParamsT | None, index: ModelIndex) -> Any:
    """`params` for torch's constructor, which refuses the empty list that a stage may have."""
    if params is None:
        params = [entry.tensor for entry in index.parameters]
    if isinstance(params, torch.Tensor):  # torch refuses it, with a good message
        return params
    return list(params) or [{"params": []}]


def _settings_in(group: _Group) -> _Group:
    return {key: value for key, value in group.items() if key not in _NOT_SETTINGS}


def _copy_settings(source: Optimizer, target: Optimizer) -> None:
    """Copy each group's settings. Schedulers edit the outer groups, and optimisers the inner."""
    for given, group in zip(source.param_groups, target.param_groups, strict=True):
        group.update(_settings_in(given))
