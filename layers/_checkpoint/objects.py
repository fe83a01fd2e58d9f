"""Objects: state that has no shards, and that may differ between ranks in any way.

They are the caller's `extra`, modules' extra state, and buffers whose copies are not equal. Each
distinct value is kept once, under its digest. An `ObjectRecord` says which ranks have which.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import TypedDict

import torch
from torch import nn

from parallel_state import ArgumentError
from parallel_state._allow import how_to_allow, is_allowed
from parallel_state._sharding import is_dtensor, is_whole

from .._index import Entry, ModelIndex, prefix_of
from .._modules import EXTRA_STATE, takes_extra_state
from .serialization import bytes_of, digest_of

EXTRA = ":extra"  # the name of the caller's `extra`, which no tensor has
_DENSE_AXES = ("tp", "cp", "dp", "pp")  # they determine a rank
_MODEL_AXES = ("tp", "ep", "pp")  # along which ranks hold other parts of the model

Position = Mapping[str, int]  # a rank's index on each axis


class ObjectRecord(TypedDict):
    """The distinct values of one object, and the ranks that have each.

    Attributes:
        axes: The axes along which it differs, with their sizes.
        values: Digests, by a holder's indices on those axes, such as "0,1". Rank 0's is first.
    """

    axes: dict[str, int]
    values: dict[str, str]


def merge_objects(
    shares: list[tuple[Position, dict[str, str]]], sizes: Mapping[str, int]
) -> dict[str, ObjectRecord]:
    """Each object's record, from each rank's position and its digests by name."""
    holders: dict[str, list[tuple[Position, str]]] = {}
    for position, digests in shares:
        for name, digest in digests.items():
            holders.setdefault(name, []).append((position, digest))
    return {name: _record(name, found, sizes) for name, found in holders.items()}


def choose_value(
    name: str, record: ObjectRecord, position: Position, sizes: Mapping[str, int]
) -> tuple[str, str | None]:
    """The digest of a rank's value on some layout, and a warning if it has none of its own."""
    axes = record["axes"]
    changed = [axis for axis, size in axes.items() if sizes[axis] != size]
    if not changed and (own := record["values"].get(_key(position, axes))):
        return own, None
    layout = " and ".join(f"{axis}={size}" for axis, size in axes.items())
    problem = (
        f"{name.lstrip(':')} differs between the ranks of {layout}, and this layout is another"
    )
    if name != EXTRA and set(changed) & set(_MODEL_AXES) and not is_allowed("buffers"):
        raise ArgumentError(
            f"{problem}, so all values but the first would be lost. Keep shards in declared "
            "parameters, and each stage's modules under paths that no other stage uses. "
            + how_to_allow("buffers")
        )
    return next(iter(record["values"].values())), f"{problem}. Every rank gets the first's."


def extra_state_modules(index: ModelIndex) -> dict[str, nn.Module]:
    """The modules that take extra state, by that state's name in the whole model."""
    found: dict[str, nn.Module] = {}
    for chunk in range(len(index.chunks)):
        for path, module in index.modules_of(chunk):
            if takes_extra_state(module) and not any(module is one for one in found.values()):
                name = _prefix_in_whole(index, module, path) + EXTRA_STATE
                while name in found:  # as the roots of two chunks are
                    name = f"{chunk}:{name}"
                found[name] = module
    return found


def replicated_buffers(index: ModelIndex) -> list[Entry]:
    """The persistent buffers that are taken to be the same on all their holders."""
    buffers = (entry for entry in index.entries if not (entry.is_parameter or entry.is_alias))
    return [one for one in buffers if is_whole(one.spec) and not is_dtensor(one.tensor)]


def find_unequal(
    index: ModelIndex, others: Callable[[], dict[str, torch.Tensor]] = dict
) -> list[str]:
    """The names of the buffers that differ between their holders. Every rank calls it.

    Args:
        others: Gives further tensors to compare, by name. If it raises, all ranks do.
    """

    def digests() -> dict[str, str]:
        tensors = others() | {entry.name: entry.tensor for entry in replicated_buffers(index)}
        if index.whole_model_peers().size == 1:
            return {}
        return {name: digest_of(bytes_of(one)) for name, one in tensors.items() if not one.is_meta}

    def compare(shares: list[dict[str, str]]) -> list[str]:
        firsts: dict[str, str] = {}
        pairs = (pair for share in shares for pair in share.items())
        return sorted({name for name, one in pairs if firsts.setdefault(name, one) != one})

    return index.whole_model_peers().run(digests, compare)


def _prefix_in_whole(index: ModelIndex, module: nn.Module, path: str) -> str:
    """A module's prefix in the whole model: from a named tensor in it, as paths vary by stage."""
    has_stages = index.coordinates.sizes["pp"] > 1
    inside = {one: name for name, one in module.named_modules()} if has_stages else {module: ""}
    for entry in index.entries:
        if entry.is_named and entry.module in inside:
            ending = f".{prefix_of(inside[entry.module])}{entry.key}"
            if f".{entry.name}".endswith(ending):
                return entry.name.removesuffix(ending[1:])
    return prefix_of(path)


def _record(
    name: str, holders: list[tuple[Position, str]], sizes: Mapping[str, int]
) -> ObjectRecord:
    """One object's record, with the fewest axes that determine its value."""

    def depends_only_on(axes: list[str]) -> bool:
        seen: dict[str, str] = {}
        return all(seen.setdefault(_key(at, axes), digest) == digest for at, digest in holders)

    axes = [axis for axis in _DENSE_AXES if sizes[axis] > 1]
    for axis in axes[:]:
        if depends_only_on(fewer := [other for other in axes if other != axis]):
            axes = fewer
    is_of_experts = depends_only_on(["etp", "ep", "pp"]) and not depends_only_on(["tp", "pp"])
    if name != EXTRA and sizes["ep"] > 1 and is_of_experts:
        axes.append("ep")
    values: dict[str, str] = {}
    for position, digest in holders:
        values.setdefault(_key(position, axes), digest)
    return {"axes": {axis: sizes[axis] for axis in axes}, "values": values}


def _key(position: Position, axes: Iterable[str]) -> str:
    return ",".join(str(position[axis]) for axis in axes)
