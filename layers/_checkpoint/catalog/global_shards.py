"""All ranks' offers as one: a catalog, and who can supply each box of it."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from parallel_state import AgreementError, ArgumentError
from parallel_state._allow import how_to_allow, is_allowed
from parallel_state._encoding import dtype_named
from parallel_state._sharding import Box

from ..._ops import Fingerprint, tolerance_of
from ..objects import merge_objects
from .local_shards import Kind
from .optimizer import merge_optimizers
from .random_state import merge_random
from .schema import SECTIONS, Catalog, Stored

_LEAST_NORM = 1e-2  # beside the norm of values that started at zero, any drift is large
_IF_SHARDS = (
    "If they are shards, declare() them, or give experts an expert_index. If they are replicas, "
    "see check_replicas()."
)


class Copy(NamedTuple):
    """One rank's copy of a box."""

    rank: int
    part: int  # its place in that rank's offer
    sample: Fingerprint | None  # None if its rank knows of no other copy


class Holdings:
    """Refuses offers that do not make up one model.

    Args:
        offers: By rank: `Offer.describe()`, with the "samples".
        name_ranks: For messages, as is `result`: what the state goes into.

    Attributes:
        catalog: Its tensors have no boxes yet.
        copies: By section, name and box, those that will serve. Of unlike ones, only the first.
    """

    def __init__(
        self, offers: Mapping[int, Any], name_ranks: Callable[[list[int]], str], result: str
    ) -> None:
        self._offers = offers
        self._name_ranks = name_ranks
        self._result = result
        self._parameters: set[tuple[str, str]] = set()
        self.warnings: list[str] = []
        self.catalog = self._merge_fields()
        self._merge_tensors()
        self.copies = self._find_copies()
        self._check_cover()

    def is_parameter(self, section: str, name: str) -> bool:
        return (section, name) in self._parameters

    def _merge_fields(self) -> Catalog:
        offers = list(self._offers.values())
        shares = [offer["optimizer"] for offer in offers]
        without = [rank for rank, offer in self._offers.items() if offer["optimizer"] is None]
        if any(shares) and without:
            raise ArgumentError(
                f"Some ranks passed an optimizer, but not {self._name_ranks(without)}. Pass it on "
                "all."
            )
        return Catalog(
            layout=offers[0]["layout"],
            tensors={section: {} for section in SECTIONS},
            aliases={alias: name for offer in offers for alias, name in offer["aliases"].items()},
            # With one rank, the lists in it are the optimiser's own.
            optimizer=copy.deepcopy(merge_optimizers(shares)) if any(shares) else None,
            random=merge_random([offer["random"] for offer in offers]),
            conventions={k: v for offer in offers for k, v in offer["conventions"].items()},
            objects=merge_objects([offer["objects"] for offer in offers]),
        )

    def _merge_tensors(self) -> None:
        firsts: dict[tuple[str, str], tuple[int, Kind]] = {}  # the first rank that offers each
        for rank, offer in self._offers.items():
            for section, name, fields in offer["tensors"]:
                theirs = Kind(*fields)
                first, kind = firsts.setdefault((section, name), (rank, theirs))
                if kind != theirs:
                    raise self._two_meanings(name, [first, rank])
        for rank, offer in self._offers.items():
            for alias, name in offer["aliases"].items():
                if ("model", alias) in firsts:
                    first, _ = firsts["model", alias]
                    raise self._two_meanings(alias, [first, rank])
                if self.catalog.aliases[alias] != name:
                    raise self._two_meanings(alias, [rank])
        for (section, name), (_, kind) in firsts.items():
            self.catalog.tensors[section][name] = Stored(dtype_named(kind.dtype), tuple(kind.shape))
            if kind.is_parameter:
                self._parameters.add((section, name))

    def _find_copies(self) -> dict[tuple[str, str, Box], list[Copy]]:
        copies: dict[tuple[str, str, Box], list[Copy]] = defaultdict(list)
        for rank, offer in self._offers.items():
            for part, (section, name, offsets, sizes) in enumerate(offer["parts"]):
                sample = offer["samples"][part]
                one = Copy(rank, part, sample and Fingerprint(*sample))
                copies[section, name, Box(tuple(offsets), tuple(sizes))].append(one)

        lost = []
        for (section, name, _), holders in copies.items():
            first, *others = holders
            if all(other.sample == first.sample for other in others):
                continue
            del holders[1:]
            far = [other for other in others if self._have_parted(section, name, first, other)]
            if far and self.is_parameter(section, name):
                lost.append(f"{name} on {self._name_ranks([first.rank, far[0].rank])}")
        if lost:
            problem = f"Copies of {len(lost)} parameter(s) differ, such as {lost[0]}"
            if not is_allowed("weights"):
                raise AgreementError(
                    f"{problem}. Each is taken for a replica, and {self._result} would lose all "
                    f"but the first. {_IF_SHARDS} {how_to_allow('weights')}"
                )
            self.warnings.append(f"{problem}, and {self._result} holds only the first.")
        return copies

    def _have_parted(self, section: str, name: str, one: Copy, other: Copy) -> bool:
        """By more than rounding. A sample is noisier than its tensor, so the bound is wide."""
        if one.sample is None or other.sample is None:
            return False
        dtype = self.catalog.tensors[section][name].dtype
        tolerance = tolerance_of(dtype, self._offers[one.rank]["is_on_cpu"], is_weight=False)
        return one.sample.is_far_from(other.sample, tolerance, _LEAST_NORM, may_overflow=False)

    def _two_meanings(self, name: str, ranks: list[int]) -> ArgumentError:
        return ArgumentError(
            f"{name!r} means different tensors on {self._name_ranks(ranks)}. Give each layer its "
            "path in the whole model as name=, and keep other modules under paths that no other "
            "stage uses."
        )

    def _check_cover(self) -> None:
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
