"""The lines that say how ranks differ: in their settings, their failures or their GPUs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .._validation import name_ranks

SAME_SETTINGS = "Pass the same settings on every rank."
_MOST_VALUES = 6


class Variant(NamedTuple):
    """Some settings and a failure, with the global ranks that have brought exactly those."""

    settings: Mapping[str, str]
    failure: str | None
    ranks: list[int]


def differences(variants: Sequence[Variant], advice: str) -> list[str]:
    """A line for each setting that has several values, the commonest value first.

    A setting that some ranks lack is compared among the others. A rank that has failed early lacks
    the derived ones, and its failure says why.
    """
    holders: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for variant in variants:
        for name, value in variant.settings.items():
            holders[name][value] += variant.ranks
    lines = []
    for name, by_value in holders.items():
        if len(by_value) > 1:
            values = sorted(by_value.items(), key=lambda item: (-len(item[1]), min(item[1])))
            shown = [f"{value} on {name_ranks(ranks)}" for value, ranks in values[:_MOST_VALUES]]
            if len(values) > len(shown):
                shown.append(f"and {len(values) - len(shown)} more values")
            lines.append(f"  {name}: {'; '.join(shown)}")
    return ["The ranks disagree:", *lines, advice] if lines else []


def minority(variants: Sequence[Variant]) -> list[int]:
    """The ranks outside the commonest variant. In a tie, the lowest rank's counts as commonest."""
    usual = max(variants, key=lambda variant: (len(variant.ranks), -min(variant.ranks)))
    return [rank for variant in variants if variant is not usual for rank in variant.ranks]


def failures(variants: Sequence[Variant]) -> list[str]:
    lines = [f"On {name_ranks(one.ranks)}: {one.failure}" for one in variants if one.failure]
    return lines[:_MOST_VALUES]


def shared_gpus(gpus: Mapping[int, str]) -> list[str]:
    """Lines on the GPUs that several ranks have claimed, given each rank's."""
    ranks_by_gpu = defaultdict(list)
    for rank in sorted(gpus):
        ranks_by_gpu[gpus[rank]].append(rank)
    shared = [(ranks, gpu) for gpu, ranks in ranks_by_gpu.items() if len(ranks) > 1]
    if not shared:
        return []
    return [
        "NCCL needs a GPU for each rank, but:",
        *(f"  {name_ranks(ranks)} share {gpu}" for ranks, gpu in shared[:_MOST_VALUES]),
        "Start at most one rank for each GPU of a host, and check CUDA_VISIBLE_DEVICES.",
    ]
