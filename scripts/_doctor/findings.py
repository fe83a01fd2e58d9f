"""The doctor's checks, which turn all ranks' records into one report."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import TypeVar

from parallel_state import Layout
from parallel_state._torch_private import why_untested
from parallel_state._validation import listed, name_ranks, ranges

from .records import DoctorFinding, DoctorRecord, DoctorReport, GroupProbe, Level, RoleSummary

# The share of the usual speed below which a rank is slow. Ranks on CPUs compete for cores, and vary
# far more.
_SLOW_GPU = 0.8
_SLOW_CPU = 0.4
_SLOW_GROUP = 1 / 3
_MOST_LISTED = 6

_Value = TypeVar("_Value")


def report(records: Sequence[DoctorRecord], layout: Layout, *, strict: bool) -> DoctorReport:
    """Run every check on the records, which are in the order of their ranks."""
    job = _RecordChecks(records)
    findings = [
        *job.on_each_rank("error", "shadow", lambda record: record["shadows"]),
        *job.on_each_rank("error", "import", _import_errors),
        *job.on_each_rank("warning", "untested", _untested_torch),
        *job.on_each_rank("warning", "kernel", _failed_kernels),
        *job.wrong_groups(),
        *job.differences(),
        *job.placement(),
        *job.on_each_rank("warning", "hidden GPUs", job.hidden_gpus),
        *job.on_each_rank("warning", "Triton cache", _shared_triton_cache),
        *job.slowness(),
    ]
    findings.sort(key=lambda finding: finding["level"])
    first = records[0]
    return {
        "ok": not any(strict or finding["level"] == "error" for finding in findings),
        "launch": first["launch"],
        "versions": first["versions"],
        "device": first["device"],
        "visible_gpus": first["visible_gpus"],
        "backends": first["backends"],
        "kernels": first["kernels"],
        "fp8": first["fp8"],
        "environment": first["environment"],
        "layout": {axis: getattr(layout, axis) for axis in ("world_size", "tp", "cp", "dp", "pp")},
        "ranks": [
            {"rank": rank, "host": record["host"], "gflops": record["gflops"]}
            for rank, record in enumerate(records)
        ],
        "groups": {name: job.summary(name) for name in job.groups},
        "findings": findings,
    }


def _import_errors(record: DoctorRecord) -> Iterator[str]:
    if record["import_error"] is not None:
        yield f"importing our layers raised {record['import_error']}"


def _untested_torch(record: DoctorRecord) -> Iterator[str]:
    version = record["versions"].get("torch")
    if version is not None and (text := why_untested(version)) is not None:
        yield text


def _failed_kernels(record: DoctorRecord) -> Iterator[str]:
    for name, fault in record["kernels"].items():
        if fault is not None:
            yield f"the kernel {name} failed its check: {fault}. A slower one will serve."


def _shared_triton_cache(record: DoctorRecord) -> Iterator[str]:
    if (cache := record["shared_triton_cache"]) is not None:
        yield (
            f"Triton's cache is {cache}. Hosts that compile into one folder at once can fail with "
            '"Stale file handle". Set TRITON_CACHE_DIR to a folder on each host\'s own disk.'
        )


class _RecordChecks:
    """The checks, each of which yields its findings on the whole job."""

    def __init__(self, records: Sequence[DoctorRecord]) -> None:
        self.records = records
        self.host_sizes = Counter(record["host"] for record in records)  # in ranks
        self.probes: dict[str, dict[int, GroupProbe]] = defaultdict(dict)  # by role and rank
        self.groups: dict[str, dict[int, list[int]]] = {}  # by role and first member: the members
        for rank, record in enumerate(records):
            for name, probe in record["groups"].items():
                self.probes[name][rank] = probe
                self.groups.setdefault(name, {}).setdefault(probe["first"], []).append(rank)

    def summary(self, name: str) -> RoleSummary:
        probes = list(self.probes[name].values())
        rates = [self._rate(name, members) for members in self.groups[name].values()]
        return {
            "size": probes[0]["size"],
            "backend": probes[0]["backend"],
            "communicator": probes[0]["communicator"],
            "count": len(rates),
            "proved": all(probe["sum_is_right"] and not probe["wrong"] for probe in probes),
            "latency_us": statistics.median(probe["latency_us"] for probe in probes),
            "gb_per_s": statistics.median(rates),
            "slowest_gb_per_s": min(rates),
        }

    def on_each_rank(
        self, level: Level, kind: str, check: Callable[[DoctorRecord], Iterable[str]]
    ) -> Iterator[DoctorFinding]:
        """A finding for each problem that `check` finds, with the ranks that have it."""
        by_rank = enumerate(map(check, self.records))
        problems = _ranks_of((rank, text) for rank, texts in by_rank for text in texts)
        for text, ranks in problems.items():
            yield self._finding(level, kind, ranks, f"On {self._who(ranks)}, {text}")

    def wrong_groups(self) -> Iterator[DoctorFinding]:
        for name, probes in self.probes.items():
            if wrong := {rank: probe["wrong"] for rank, probe in probes.items() if probe["wrong"]}:
                first = wrong[min(wrong)]
                text = (
                    f"The {name} group is wrong on {self._who(wrong)}: it reached "
                    f"{ranges(first['reached'])}, not {ranges(first['expected'])}."
                )
                yield self._finding("error", "members", wrong, text)
            if ranks := [rank for rank, probe in probes.items() if not probe["sum_is_right"]]:
                text = f"An all-reduce on the {name} group gave a wrong sum on {self._who(ranks)}."
                yield self._finding("error", "sum", ranks, text)

    def differences(self) -> Iterator[DoctorFinding]:
        records = self.records
        for name in dict.fromkeys(name for record in records for name in record["versions"]):
            versions = (record["versions"].get(name) or "not installed" for record in records)
            yield from self._odd_ones("error", "versions", name, versions)
        for name in dict.fromkeys(name for record in records for name in record["environment"]):
            values = (record["environment"].get(name, "unset") for record in records)
            yield from self._odd_ones("warning", "environment", name, values)
        devices = (record["device"] for record in records)
        yield from self._odd_ones("warning", "device", "The device", devices)
        counts = (record["visible_gpus"] for record in records)
        yield from self._odd_ones("warning", "device", "The number of visible GPUs", counts)
        backends = (record["backends"] for record in records)
        chosen = (one["auto"]["name"] if one else None for one in backends)
        yield from self._odd_ones("warning", "backend", "The layers' back end", chosen)

    def placement(self) -> Iterator[DoctorFinding]:
        ranks = [rank for rank, record in enumerate(self.records) if record["host_is_loopback"]]
        if ranks and len(self.host_sizes) > 1:
            text = (
                f"For {self._who(ranks)}, the host's name resolves to loopback, where Gloo's "
                "groups would wait for other hosts in vain. Set GLOO_SOCKET_IFNAME."
            )
            yield self._finding("warning", "loopback", ranks, text)
        tp_groups = self.groups.get("tp", {}).values()
        if crossing := [members for members in tp_groups if len(self._hosts(members)) > 1]:
            ranks = [rank for members in crossing for rank in members]
            text = (
                f"TP crosses hosts on {self._who(ranks)}, which is slow unless NVLink joins them."
            )
            yield self._finding("warning", "placement", ranks, text)

    def hidden_gpus(self, record: DoctorRecord) -> Iterator[str]:
        """Slurm may hide the GPUs through which NCCL reaches the other ranks of a host."""
        binding = record["gpu_binding"]
        if binding is not None and 0 < record["visible_gpus"] < self.host_sizes[record["host"]]:
            yield (
                f"Slurm hides the GPUs of the host's other ranks ({binding}). Where cgroups "
                "enforce that, NCCL fails or does without NVLink. Ask for --gpus-per-node in "
                "place of --gpus-per-task, or add --gpu-bind=none."
            )

    def slowness(self) -> Iterator[DoctorFinding]:
        speeds = [record["gflops"] for record in self.records]
        usual = statistics.median_high(speeds)
        limit = usual * (_SLOW_CPU if self.records[0]["device"].startswith("CPU") else _SLOW_GPU)
        if ranks := [rank for rank, speed in enumerate(speeds) if speed < limit]:
            text = (
                f"Matrix products are slow on {self._who(ranks)}: down to {min(speeds):,.0f} "
                f"GFLOP/s, where {usual:,.0f} is usual. Look for another process there, or for "
                "throttling."
            )
            yield self._finding("warning", "slow rank", ranks, text)
        for name, groups in self.groups.items():
            if self.summary(name)["communicator"] == name:
                # Only groups over equally many hosts can be expected to match.
                spans = [(first, len(self._hosts(members))) for first, members in groups.items()]
                for firsts in _ranks_of(spans).values():
                    yield from self._slow_groups(name, [groups[first] for first in firsts])

    def _slow_groups(self, name: str, groups: list[list[int]]) -> Iterator[DoctorFinding]:
        rates = [self._rate(name, members) for members in groups]
        usual = statistics.median_high(rates)
        ranks = []
        for members, rate in zip(groups, rates, strict=True):
            if rate < usual * _SLOW_GROUP:
                ranks += members
        if ranks:
            text = (
                f"The {name} group is slow on {self._who(ranks)}: down to {min(rates):.3g} GB/s, "
                f"where {usual:.3g} is usual. Suspect a host that every slow group has."
            )
            yield self._finding("warning", "slow group", ranks, text)

    def _odd_ones(
        self, level: Level, kind: str, name: str, values: Iterable[object]
    ) -> Iterator[DoctorFinding]:
        """A finding on the ranks whose value of `name` is not the commonest, if there are any."""
        by_value = _ranks_of(enumerate(values))
        (usual, most), *others = sorted(by_value.items(), key=lambda pair: -len(pair[1]))
        if others:
            shown = [f"{value} on {self._who(ranks)}" for value, ranks in others[:_MOST_LISTED]]
            if len(others) > _MOST_LISTED:
                shown.append(f"{len(others) - _MOST_LISTED} more values")
            text = f"{name} is {'; '.join(shown)}, but {usual} on {name_ranks(most)}."
            yield self._finding(level, kind, [rank for _, ranks in others for rank in ranks], text)

    def _rate(self, name: str, members: list[int]) -> float:
        return min(self.probes[name][rank]["gb_per_s"] for rank in members)

    def _hosts(self, ranks: Iterable[int]) -> list[str]:
        return list(dict.fromkeys(self.records[rank]["host"] for rank in sorted(ranks)))

    def _who(self, ranks: Collection[int]) -> str:
        return f"{name_ranks(ranks)} ({listed(self._hosts(ranks), _MOST_LISTED)})"

    def _finding(
        self, level: Level, kind: str, ranks: Collection[int], message: str
    ) -> DoctorFinding:
        return {
            "level": level,
            "kind": kind,
            "ranks": sorted(ranks),
            "hosts": self._hosts(ranks),
            "message": message,
        }


def _ranks_of(pairs: Iterable[tuple[int, _Value]]) -> dict[_Value, list[int]]:
    """From pairs of a rank and a value to the ranks that have each value."""
    ranks = defaultdict(list)
    for rank, value in pairs:
        ranks[value].append(rank)
    return ranks
