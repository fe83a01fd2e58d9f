"""Saving: ranks offer what they hold, rank 0 picks each box's writer, and the manifest is last."""

import json
import math
import os
import warnings
import zlib
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from parallel_state._errors import ArgumentError
from parallel_state._sharding import ShardSpec

from .._training.full_state import gather_fp8_state, local_fp8_state
from .._training.inventory import Entry, Inventory, Model, at_rest
from .files import Part, parts_of, write_parts
from .folder import as_path, commit, replacing, writing
from .manifest import (
    SECTIONS,
    Box,
    File,
    Manifest,
    Stored,
    describe_layout,
    dtype_name,
    dtype_named,
)
from .optimizer import describe_optimizer, merge_optimizers
from .random_state import describe_random, generator_states, merge_random
from .together import Ranks

_SAMPLE = 256  # elements of a box that stand for it when copies are compared


@torch.no_grad()
def save_checkpoint(
    path: str | os.PathLike[str],
    model: Model,
    optimizer: Optimizer | None = None,
    *,
    extra: Any = None,
) -> None:
    """Save the weights, FP8 state, optimiser and random state, for any layout to load.

    Every rank of the model's context calls this, and writes a share of what it holds. An earlier
    checkpoint in `path` stays whole until the new one is, and other files there are left alone. A
    failure on one rank is an error on all.

    Args:
        extra: JSON, such as the step and the position in the data. Rank 0's is stored.
    """
    inventory = at_rest(model)
    ranks, offer = Ranks(inventory), _Offer(inventory)
    fp8_state, draft = gather_fp8_state(inventory), _Draft(ranks, inventory)
    with ExitStack() as stack:

        def describe() -> dict[str, Any]:
            as_path(path)
            offer.add_model(optimizer)
            offer.add_own_state(fp8_state)
            return offer.describe(extra)

        def assign(offers: list[Any]) -> dict[str, Any]:
            return {**draft.assign(offers), "folder": stack.enter_context(replacing(Path(path)))}

        def write() -> list[Any]:
            with writing(Path(path)):
                mine = (offer.parts[index] for index in plan["parts"][ranks.rank])
                return write_parts(Path(path, plan["folder"]), ranks.rank, mine)

        def finish(written: list[Any]) -> None:
            commit(Path(path), draft.completed(plan["folder"], written))
            stack.close()  # so that no rank returns to a folder that is still changing

        plan = ranks.step(describe, assign)
        ranks.step(write, finish)
    for warning in plan["warnings"]:
        warnings.warn(warning, stacklevel=3)


class _Offer:
    """What one rank can write."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self.parts: list[Part] = []
        self._tensors: list[Any] = []
        self._optimizer: dict[str, Any] | None = None

    def add_model(self, optimizer: Optimizer | None) -> None:
        self._inventory.require_unique_names()
        for entry in self._inventory.entries:
            if entry.tensor.is_meta:
                raise ArgumentError(
                    f"{entry.name} is on the meta device, so it has no values. Call to_empty() "
                    "first."
                )
            if not entry.is_alias:
                self._add("model", entry.name, entry.tensor, entry.spec, entry)
        if optimizer is not None:
            self._optimizer, tensors = describe_optimizer(self._inventory, optimizer)
            for name, (entry, tensor, spec) in tensors.items():
                self._add("optimizer", name, tensor, spec, entry)

    def add_own_state(self, merged: dict[str, torch.Tensor]) -> None:
        """Torch's generators, the FP8 state `merged` over ranks, and this rank's if it differs."""
        inventory = self._inventory
        for kind, state in generator_states(inventory).items():
            self._add("ranks", f"{inventory.rank}:generator.{kind}", state)
        for name, own in local_fp8_state(inventory).items():
            self._add("model", name, merged[name])
            if not torch.equal(own.cpu(), merged[name]):
                self._add("ranks", f"{inventory.rank}:{name}", own)

    def describe(self, extra: Any) -> dict[str, Any]:
        entries, modules = (
            self._inventory.entries,
            [item for chunk in self._inventory.modules for item in chunk],
        )
        names = {id(entry.tensor): entry.name for entry in entries if not entry.is_alias}
        return {
            "extra": _checked(extra),
            "aliases": {
                e.name: names[id(e.tensor)] for e in entries if e.name != names[id(e.tensor)]
            },
            "optimizer": self._optimizer,
            "random": describe_random(self._inventory),
            "unstored": [
                name
                for name, m in modules
                if type(m).get_extra_state is not nn.Module.get_extra_state
            ],
            "tensors": self._tensors,
            "parts": [
                (p.section, p.name, p.offsets, p.view.shape, _sample(p.view)) for p in self.parts
            ],
        }

    def _add(
        self,
        section: str,
        name: str,
        tensor: torch.Tensor,
        spec: ShardSpec | None = None,
        entry: Entry | None = None,
    ) -> None:
        # Only `name=` says that two stages mean the same tensor.
        stage = None if entry is None or entry.is_named else self._inventory.placement.ranks["pp"]
        is_parameter = (
            entry is not None and entry.tensor is tensor and isinstance(tensor, nn.Parameter)
        )
        shape = tensor.shape if spec is None else spec.global_shape
        self._tensors.append(
            (section, name, dtype_name(tensor.dtype), list(shape), stage, is_parameter)
        )
        self.parts += parts_of(section, name, tensor, spec)


class _Draft:
    """Rank 0's manifest in the making."""

    def __init__(self, ranks: Ranks, inventory: Inventory) -> None:
        self._ranks = ranks
        tensors: dict[str, dict[str, Stored]] = {section: {} for section in SECTIONS}
        self._manifest = Manifest(
            None, describe_layout(inventory.context), "", [], tensors, {}, None, {}
        )
        self._parameters: set[tuple[str, str]] = set()
        self._warnings: list[str] = []

    def assign(self, offers: list[Any]) -> dict[str, Any]:
        """Which of its parts each rank writes."""
        self._merge_fields(offers)
        self._merge_tensors(offers)
        copies: dict[tuple[Any, ...], list[tuple[int, int, int]]] = defaultdict(list)
        for rank, offer in enumerate(offers):
            for index, (section, name, offsets, sizes, sample) in enumerate(offer["parts"]):
                copies[section, name, tuple(offsets), tuple(sizes)].append((rank, index, sample))

        loads, parts = [0] * len(offers), [list[int]() for _ in offers]
        covered: dict[tuple[str, str], int] = defaultdict(int)
        drifted: dict[str, list[int]] = {}
        for (section, name, _, sizes), holders in copies.items():
            others = [rank for rank, _, sample in holders if sample != holders[0][2]]
            if others and (section, name) in self._parameters:
                drifted.setdefault(name, [holders[0][0], others[0]])
            rank, index, _ = (
                holders[0] if others else min(holders, key=lambda holder: loads[holder[0]])
            )
            parts[rank].append(index)
            loads[rank] += math.prod(sizes)
            covered[section, name] += math.prod(sizes)
        self._check_cover(covered)
        for name, pair in list(drifted.items())[:1]:
            self._warnings.append(
                f"Copies of {len(drifted)} parameter(s) differ, such as {name} on "
                f"{self._ranks.name(pair)}, and the checkpoint holds only the first. If they are "
                "shards, mark them as Megatron does, or give experts an expert_index. If they are "
                "replicas, see check_replicas()."
            )
        return {"parts": [sorted(indices) for indices in parts], "warnings": self._warnings}

    def completed(self, folder: str, written: list[Any]) -> Manifest:
        manifest = self._manifest
        manifest.folder = folder
        for fields, boxes in (item for theirs in written for item in theirs):
            file = File(*fields)
            for name, offsets, sizes in boxes:
                manifest.tensors[file.section][name].boxes.append(
                    Box(len(manifest.files), offsets, sizes)
                )
            manifest.files.append(file)
        return manifest

    def _merge_fields(self, offers: list[Any]) -> None:
        manifest, shares = self._manifest, [offer["optimizer"] for offer in offers]
        if any(shares) and (
            without := [rank for rank, share in enumerate(shares) if share is None]
        ):
            raise ArgumentError(
                f"Some ranks passed an optimizer, but not {self._ranks.name(without)}. Pass it on "
                "all."
            )
        manifest.optimizer = merge_optimizers(shares) if any(shares) else None
        manifest.random = merge_random([offer["random"] for offer in offers])
        manifest.aliases = {
            alias: name for offer in offers for alias, name in offer["aliases"].items()
        }
        manifest.extra = json.loads(offers[0]["extra"])
        if others := [
            rank for rank, offer in enumerate(offers) if offer["extra"] != offers[0]["extra"]
        ]:
            self._warnings.append(
                f"extra differs on {self._ranks.name(others)}, and the checkpoint holds only the "
                "first rank's. Pass the same value on all."
            )
        if unstored := [name for offer in offers for name in offer["unstored"]]:
            self._warnings.append(
                "The checkpoint does not hold what get_extra_state() of "
                f"{unstored[0] or 'the model'} returns. Keep that state in buffers, or pass it as "
                "extra."
            )

    def _merge_tensors(self, offers: list[Any]) -> None:
        kinds: dict[tuple[str, str], tuple[int, list[Any]]] = {}
        for rank, offer in enumerate(offers):
            for section, name, *kind in offer["tensors"]:
                first, known = kinds.setdefault((section, name), (rank, kind))
                if known != kind:
                    raise ArgumentError(
                        f"{name!r} means different tensors on {self._ranks.name([first, rank])}. "
                        "Give each layer its path in the whole model as name=, and keep other "
                        "modules under paths that no other stage uses."
                    )
        for (section, name), (_, (dtype, shape, _, is_parameter)) in kinds.items():
            self._manifest.tensors[section][name] = Stored(dtype_named(dtype), tuple(shape))
            if is_parameter:
                self._parameters.add((section, name))

    def _check_cover(self, covered: dict[tuple[str, str], int]) -> None:
        for section, named in self._manifest.tensors.items():
            for name, stored in named.items():
                if (held := covered[section, name]) != math.prod(stored.shape):
                    raise ArgumentError(
                        f"The ranks' shards of {name} have {held} elements, but its shape is "
                        f"{stored.shape}. Shard all its copies alike, and only over the ranks of "
                        "the model's context."
                    )


def _checked(extra: Any) -> str:
    """`extra` as text, if it would come back as it is, but for tuples."""

    def has_text_keys(value: Any) -> bool:
        if isinstance(value, dict):
            return all(isinstance(key, str) and has_text_keys(item) for key, item in value.items())
        return not isinstance(value, list | tuple) or all(map(has_text_keys, value))

    try:
        text = json.dumps(extra)
        if not has_text_keys(extra):
            raise TypeError("a key is not a string")
    except (TypeError, ValueError) as error:
        raise ArgumentError(
            f"extra is not JSON: {error}. Pass numbers, strings, lists, and dicts with string keys."
        ) from error
    return text


def _sample(view: torch.Tensor) -> int:
    row = view[(0,) * (view.dim() - 1)].reshape(-1)[:_SAMPLE]
    return zlib.crc32(
        row.cpu().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().data
    )
