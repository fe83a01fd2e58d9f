"""`GlobalShards`: all ranks' shards merged into one catalog, with the ranks that hold each box."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from parallel_state import AgreementError, ArgumentError
from parallel_state._allow import how_to_allow, is_allowed
from parallel_state._encoding import dtype_named
from parallel_state._sharding import Box

from ..._ops import Fingerprint, tolerance_of
from ..objects import merge_objects
from .local_shards import ShardList, TensorInfo
from .optimizer import merge_optimizers
from .random_state import merge_random
from .schema import SECTIONS, Catalog, StoredTensor

_LEAST_NORM = 1e-2  # beside the norm of values that started at zero, any drift is large
_IF_SHARDS = (
    "If they are shards, declare() them, or give experts an expert_index. If they are replicas, "
    "see check_replicas()."
)


class BoxCopy(NamedTuple):
    """One rank's copy of a box."""

    rank: int
    part: int  # its index in that rank's `LocalShards.parts`
    sample: Fingerprint | None  # None if that rank knows of no other copy


class GlobalShards:
    """Merges the ranks' lists of shards, and refuses a name that means two tensors.

    Args:
        lists: By rank.
        name_ranks: Names ranks in error messages.

    Attributes:
        catalog: Its tensors have no boxes yet.
        copies: By section, name and box, in the order of the ranks.
        parameters: The sections and names of the tensors that are parameters.
    """

    def __init__(
        self, lists: Mapping[int, ShardList], name_ranks: Callable[[list[int]], str]
    ) -> None:
        self._lists = lists
        self._name_ranks = name_ranks
        self.parameters: set[tuple[str, str]] = set()
        self.catalog = self._merge_fields()
        self._merge_tensors()
        self.copies: dict[tuple[str, str, Box], list[BoxCopy]] = defaultdict(list)
        for rank, listed in lists.items():
            for part, (section, name, offsets, sizes) in enumerate(listed["parts"]):
                box = Box(tuple(offsets), tuple(sizes))
                numbers = listed["samples"][part]
                sample = None if numbers is None else Fingerprint(*numbers)
                self.copies[section, name, box].append(BoxCopy(rank, part, sample))

    def check(self, destination: str) -> list[str]:
        """Refuse replicas that have diverged, and shards that do not cover their tensor.

        Of `copies` whose samples are not equal, only the first is kept. Returns any warnings.

        Args:
            destination: What the state goes into, for messages.
        """
        warnings = []
        if lost := self._drop_unequal_copies():
            problem = f"Copies of {len(lost)} parameter(s) differ, such as {lost[0]}"
            if not is_allowed("weights"):
                raise AgreementError(
                    f"{problem}. Each is taken for a replica, and {destination} would lose all "
                    f"but the first. {_IF_SHARDS} {how_to_allow('weights')}"
                )
            warnings.append(f"{problem}, and {destination} holds only the first.")
        self.check_cover()
        return warnings

    def check_cover(self) -> None:
        """Refuse shards that overlap, or that leave a part of their tensor out."""
        covered: dict[tuple[str, str], int] = defaultdict(int)
        for section, name, box in self.copies:
            covered[section, name] += box.numel
        for section, named in self.catalog.tensors.items():
            for name, stored in named.items():
                if (held := covered[section, name]) != math.prod(stored.shape):
                    raise ArgumentError(
                        f"The ranks' shards of {name} have {held} elements, but its shape is "
                        f"{stored.shape}. Shard all its copies alike, and only over the ranks of "
                        "the model's context."
                    )

    def _merge_fields(self) -> Catalog:
        lists = list(self._lists.values())
        optimizers = [one["optimizer"] for one in lists if one["optimizer"] is not None]
        without = [rank for rank, one in self._lists.items() if one["optimizer"] is None]
        if optimizers and without:
            raise ArgumentError(
                f"Some ranks passed an optimizer, but not {self._name_ranks(without)}. Pass it on "
                "all."
            )
        return Catalog(
            layout=lists[0]["layout"],
            tensors={section: {} for section in SECTIONS},
            aliases={alias: name for one in lists for alias, name in one["aliases"].items()},
            # With one rank nothing has gone through JSON, so the values are the optimiser's own.
            optimizer=copy.deepcopy(merge_optimizers(optimizers)) if optimizers else None,
            random=merge_random([one["random"] for one in lists]),
            conventions={k: v for one in lists for k, v in one["conventions"].items()},
            objects=merge_objects([one["objects"] for one in lists], lists[0]["sizes"]),
        )

    def _merge_tensors(self) -> None:
        firsts: dict[tuple[str, str], tuple[int, TensorInfo]] = {}  # the first rank that has each
        for rank, listed in self._lists.items():
            for section, name, fields in listed["tensors"]:
                theirs = TensorInfo(*fields)
                first, info = firsts.setdefault((section, name), (rank, theirs))
                if info != theirs:
                    raise self._name_clash(name, [first, rank])
        for rank, listed in self._lists.items():
            for alias, name in listed["aliases"].items():
                if ("model", alias) in firsts:
                    first, _ = firsts["model", alias]
                    raise self._name_clash(alias, [first, rank])
                if self.catalog.aliases[alias] != name:
                    raise self._name_clash(alias, [rank])
        for (section, name), (_, info) in firsts.items():
            stored = StoredTensor(dtype_named(info.dtype), tuple(info.shape))
            self.catalog.tensors[section][name] = stored
            if info.is_parameter:
                self.parameters.add((section, name))

    def _drop_unequal_copies(self) -> list[str]:
        """Keep the first of unequal copies. Returns the parameters whose copies have diverged."""
        lost = []
        for (section, name, _), copies in self.copies.items():
            first, *others = copies
            if all(other.sample == first.sample for other in others):
                continue
            del copies[1:]
            far = [other for other in others if self._have_diverged(section, name, first, other)]
            if far and (section, name) in self.parameters:
                lost.append(f"{name} on {self._name_ranks([first.rank, far[0].rank])}")
        return lost

    def _have_diverged(self, section: str, name: str, one: BoxCopy, other: BoxCopy) -> bool:
        """Whether two copies differ by more than rounding. Samples are noisy, so it is lenient."""
        if one.sample is None or other.sample is None:
            return False
        dtype = self.catalog.tensors[section][name].dtype
        tolerance = tolerance_of(dtype, self._lists[one.rank]["is_on_cpu"], is_weight=False)
        return one.sample.is_far_from(other.sample, tolerance, _LEAST_NORM, may_overflow=False)

    def _name_clash(self, name: str, ranks: list[int]) -> ArgumentError:
        return ArgumentError(
            f"{name!r} means different tensors on {self._name_ranks(ranks)}. Give each layer its "
            "path in the whole model as name=, and keep other modules under paths that no other "
            "stage uses."
        )
