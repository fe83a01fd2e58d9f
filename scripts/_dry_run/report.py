"""What a dry run has found, as text and as JSON."""

from collections import Counter
from dataclasses import asdict, dataclass

from parallel_state._validation import name_ranks

from .launch import DryRunOptions

_MOST_PROBLEMS = 6
_MOST_RANKS = 8
_MOST_LINES = 3
_VALUES = {
    "none": "No values were computed",
    "small": "The values of small tensors were computed, and the others guessed",
    "all": "All values were computed on the CPU",
}


@dataclass(frozen=True)
class RankReport:
    """The memory, traffic and waits of a rank that has reached the script's end.

    Attributes:
        host_waits: How often each source line has made the host wait for the device.
    """

    rank: int
    peak_allocated: int
    peak_reserved: int
    sent_bytes: int
    host_waits: dict[str, int]


@dataclass(frozen=True)
class DryRunReport:
    options: DryRunOptions
    problems: list[str]
    ranks: list[RankReport]

    def as_json(self) -> dict[str, object]:
        return {
            "world": self.options.world,
            "values": self.options.values,
            "problems": self.problems,
            "ranks": [asdict(rank) for rank in self.ranks],
        }

    def __str__(self) -> str:
        options = self.options
        ran = f"{name_ranks(options.ranks)} of {options.world}"
        if self.problems:
            lines = [f"The dry run of {ran} has failed.", *self.problems[:_MOST_PROBLEMS]]
            if (more := len(self.problems) - _MOST_PROBLEMS) > 0:
                lines.append(f"There are {more} more, which --json lists.")
            if options.values != "all" and "Traceback" in self.problems[0]:
                lines.append(f"{_VALUES[options.values]}, which may be the cause. See --values.")
            return "\n".join(lines)
        lines = [f"No hang and no mismatch on {ran}. {_VALUES[options.values]}."]
        if len(options.ranks) < options.world:
            lines.append("The other ranks were taken to be on time, and to hold the same values.")
        for rank in self.ranks[:_MOST_RANKS]:
            lines.append(
                f"Rank {rank.rank}: at most {_in_units(rank.peak_allocated)} allocated and "
                f"{_in_units(rank.peak_reserved)} reserved, "
                f"{_in_units(rank.sent_bytes)} sent through NCCL, "
                f"{sum(rank.host_waits.values()):,} waits for the device"
            )
        first = self.ranks[0]
        for line, count in Counter(first.host_waits).most_common(_MOST_LINES):
            lines.append(f"  rank {first.rank} waited {count:,} x at {line}")
        return "\n".join(lines)


def _in_units(size: int) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
