"""Hooks that mark each tensor in a state dict with its place in the whole model (`ShardMark`).

`torch.distributed.checkpoint` would otherwise take every rank's shard for a replica, and
`load_state_dict` would take any rank's. Where a rank holds the whole model, nothing is marked.
"""

import re
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from parallel_state import ArgumentError, ShardSpec
from parallel_state._allow import how_to_allow, is_allowed
from parallel_state._sharding import is_dtensor, is_expert, localize, of_stacked_experts
from parallel_state._torch_private import (
    ShardMark,
    called_while_tracing,
    hook_optimizers,
    mark_of,
    optimizers_being_read,
    parameters_of,
    wants_full_state_dict,
    with_mark,
    without_mark,
)

from .config import LayerConfig
from .declaration import Declaration, declarations_of, shard_specs_of
from .live_objects import live_optimizers

_CHECK = "state_dicts"
_HAS_HOOKS = "_marks_state_dict"  # a module's attribute, which is copied along with its hooks
_LAST_NUMBER = re.compile(r"(?:.*\.)?\d+(\..*)")  # captures what follows a key's last number

_Marks = dict[torch.Tensor, ShardMark]  # by parameter

# The live modules with shards. An optimiser has only parameters, whose specs are on their modules.
_modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
# Each optimiser's marks at its first step. After a lone forward pass, FSDP2 shows other tensors.
_optimizers: weakref.WeakKeyDictionary[Optimizer, _Marks] = weakref.WeakKeyDictionary()


def mark_state_dict_of(module: nn.Module) -> None:
    """Hook the module to mark its state dict and check loads, if the model is split over ranks."""
    if not any(map(_is_model_parallel, declarations_of(module).values())):
        return
    register_module(module)
    if _HAS_HOOKS not in vars(module):
        vars(module)[_HAS_HOOKS] = True
        module.register_state_dict_post_hook(_mark_weights)
        module.register_load_state_dict_pre_hook(_check_weights)


def register_module(module: nn.Module) -> None:
    """Have optimisers mark the state of the module's declared parameters."""
    if dist.is_initialized() and dist.get_world_size() > 1:
        _modules[id(module)] = module
        hook_optimizers(_before_step)


def mark_state_of(optimizer: Optimizer, *, is_of_one_rank: bool = False) -> None:
    """Hook the optimiser to mark its state dict and check loads, if any module has shards.

    Args:
        is_of_one_rank: Each rank's optimiser has other tensors, under the same numbers.
    """
    if not _modules or optimizer in _optimizers:
        return
    _optimizers[optimizer] = _marks_of(optimizer)
    mark = _mark_own_state if is_of_one_rank else _mark_state
    optimizer.register_state_dict_post_hook(mark, prepend=True)
    optimizer.register_load_state_dict_post_hook(_check_state)
    _check_state(optimizer)  # it may have been loaded already


def _before_step(optimizer: Optimizer, *_: object) -> None:
    """Hook an optimiser at its first step, since torch has no hook for a new optimiser."""
    if torch.compiler.is_compiling():
        _mark_state_of_all()
    else:
        mark_state_of(optimizer)


@called_while_tracing
def _mark_state_of_all() -> None:
    """Hook every optimiser. A compiled step runs no hook, and its trace cannot pass one on."""
    for optimizer in live_optimizers():
        mark_state_of(optimizer)


def _is_model_parallel(declaration: Declaration) -> bool:
    return any(declaration.coordinates.sizes[axis] > 1 for axis in ("tp", "etp", "ep", "pp"))


def _marks(module: nn.Module) -> Iterator[tuple[str, torch.Tensor, ShardMark]]:
    """The name, tensor and mark of each of the module's parameters that differs between ranks."""
    if is_allowed(_CHECK):
        return
    config = _config_of(module)
    expert = _expert_index(module)
    kind = "a tensor" if expert is None else f"expert {expert}"
    for key, declaration in declarations_of(module).items():
        parameter = parameters_of(module).get(key)
        spec = shard_specs_of(module)[key]
        sizes, ranks = declaration.coordinates.sizes, declaration.coordinates.ranks
        is_replica = all(sizes[axis] == 1 for axis in (*spec.split_axes, "pp"))
        if parameter is None or is_replica or parameter.shape != spec.local_shape:
            continue
        name = declaration.global_name or ""
        if not name and config is not None and config.is_named:
            name = f"{config.name}.{key}"
        whole_id = declaration.tie or name or f"{kind} of stage {ranks['pp']}"
        if declaration.key is not None:
            # Each EP rank has another expert under this key, so the key stands for all, end to end.
            spec = of_stacked_experts(spec, 0, sizes["ep"], ranks["ep"])
        stage_and_ep_rank = ranks["pp"], ranks["ep"] if is_expert(spec) else 0
        yield key, parameter, _new_mark(parameter, spec, name, whole_id, stage_and_ep_rank)


def _config_of(module: nn.Module) -> LayerConfig | None:
    config = vars(module).get("_config")
    return config if isinstance(config, LayerConfig) else None


def _expert_index(module: nn.Module) -> int | None:
    config = _config_of(module)
    return None if config is None else config.expert_index


def _new_mark(
    tensor: torch.Tensor, spec: ShardSpec | None, name: str, whole_id: str, ranks: tuple[int, int]
) -> ShardMark:
    _, spec = localize(tensor, spec)
    return ShardMark(
        global_shape=spec.global_shape,
        global_offsets=tuple(piece.offsets for piece in spec.pieces),
        local_offsets=tuple(piece.local_offsets for piece in spec.pieces),
        local_sizes=tuple(piece.sizes for piece in spec.pieces),
        whole_name=name,
        whole_id=whole_id,
        stage_and_ep_rank=ranks,
    )


def _is_sharded_like(value: object, parameter: torch.Tensor) -> bool:
    """Whether `value` is a tensor with the shape and the DTensor placements of `parameter`."""
    if not isinstance(value, torch.Tensor) or value.shape != parameter.shape:
        return False
    return getattr(value, "placements", None) == getattr(parameter, "placements", None)


def _mark_weights(
    module: nn.Module, state: dict[str, torch.Tensor], prefix: str, _metadata: object
) -> None:
    for optimizer in optimizers_being_read():  # Adagrad has state before its first step
        mark_state_of(optimizer)
    for key, parameter, mark in _marks(module):
        value = state.get(prefix + key)
        # With `keep_vars=True`, the caller wants the parameter itself.
        if _is_sharded_like(value, parameter) and value is not parameter:
            _refuse_full_state_dict(prefix + key, parameter, mark)
            expert = _expert_index(module)
            if expert is not None and (match := _LAST_NUMBER.fullmatch(prefix + key)):
                mark = mark._replace(whole_name=mark.whole_name or f"{expert}{match[1]}")
            state[prefix + key] = with_mark(state[prefix + key], mark)


def _check_weights(
    module: nn.Module, state: dict[str, torch.Tensor], prefix: str, *_: object
) -> None:
    for key, parameter, mark in _marks(module):
        # A layer that is loaded alone may be meant to start as a copy of another.
        _refuse_other_shard(prefix + key, state.get(prefix + key), parameter, mark, bool(prefix))
    for key in declarations_of(module):  # `assign=True` would make parameters of them
        if prefix + key in state:
            state[prefix + key] = without_mark(state[prefix + key])


def _marks_of(optimizer: Optimizer) -> _Marks:
    if is_allowed(_CHECK):
        return {}
    trained = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    # Reading a DTensor of a dead context would put its mesh back into torch's caches.
    holders = [
        one for one in _modules.values() if trained.intersection(parameters_of(one).values())
    ]
    found = (triple for module in holders for triple in _marks(module))
    present = {parameter: mark for _, parameter, mark in found if parameter in trained}
    return _optimizers.get(optimizer, {}) | present


def _mark_state(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    marks = _marks_of(optimizer)
    states = state_dict["state"]
    for group, packed in zip(optimizer.param_groups, state_dict["param_groups"], strict=True):
        for parameter, number in zip(group["params"], packed["params"], strict=True):
            if parameter in marks and isinstance(states.get(number), dict):
                _refuse_full_state_dict("The optimizer's state", parameter, marks[parameter])
                states[number] = {
                    key: _marked_state(value, parameter, marks[parameter]._replace(whole_name=""))
                    for key, value in states[number].items()
                }


def _marked_state(value: object, parameter: torch.Tensor, mark: ShardMark) -> object:
    """Mark one value of a parameter's optimiser state. Another shape counts as a whole tensor."""
    if isinstance(value, torch.Tensor) and _is_sharded_like(value, parameter):
        return with_mark(value, mark)
    if not isinstance(value, torch.Tensor) or is_dtensor(value) or not value.dim():
        return value
    whole_id = f"the state of {mark.whole_id} at {mark.global_offsets}"
    return with_mark(
        value, _new_mark(value, None, mark.whole_name, whole_id, mark.stage_and_ep_rank)
    )


def _mark_own_state(_optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    def marked(value: object) -> object:
        if not isinstance(value, torch.Tensor) or is_allowed(_CHECK):
            return value
        whole_id = f"the state that rank {dist.get_rank()} owns"
        return with_mark(value, _new_mark(value, None, "", whole_id, (0, 0)))

    for number, state in state_dict["state"].items():
        state_dict["state"][number] = {key: marked(value) for key, value in state.items()}


def _check_state(optimizer: Optimizer) -> None:
    marks = _marks_of(optimizer)
    for parameter, state in optimizer.state.items():
        for key, value in state.items() if isinstance(state, dict) else ():
            if mark_of(value) is not None:
                if parameter in marks:
                    name = f"The optimizer's {key!r}"
                    _refuse_other_shard(name, value, parameter, marks[parameter], True)
                state[key] = without_mark(value)


def _refuse_other_shard(
    name: str, value: object, parameter: torch.Tensor, ours: ShardMark, is_in_model: bool
) -> None:
    theirs = mark_of(value)
    if (
        theirs is None
        or theirs.global_shape != ours.global_shape
        or not _is_sharded_like(value, parameter)
    ):
        return
    is_from_elsewhere = theirs.stage_and_ep_rank != ours.stage_and_ep_rank
    if theirs.global_offsets != ours.global_offsets:
        what = f"the shard at {theirs.global_offsets}, but this rank's is at {ours.global_offsets}"
    elif is_in_model and is_from_elsewhere and theirs.whole_id != ours.whole_id:
        what = f"{theirs.whole_id}, but on this rank it is {ours.whole_id}"
    else:
        return
    raise ArgumentError(
        f"{name} in the state dict is {what}. A state_dict() fits only the rank that gave it. Use "
        f"layers.save_checkpoint() or layers.full_state_dict(). {how_to_allow(_CHECK)}"
    )


def _refuse_full_state_dict(name: str, parameter: torch.Tensor, mark: ShardMark) -> None:
    if parameter.shape != mark.global_shape and wants_full_state_dict():
        raise ArgumentError(
            f"{name} is split over tensor- or expert-parallel ranks, which torch's "
            "full_state_dict=True does not gather. Use layers.full_state_dict() or "
            f"layers.save_checkpoint(). {how_to_allow(_CHECK)}"
        )
