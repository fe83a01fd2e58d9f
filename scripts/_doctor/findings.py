"""From every rank's record to one report. An error will break a job; a warning may only slow it."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from parallel_state import Layout
from parallel_state._torch_private import why_untested
from parallel_state._validation import listed, name_ranks, ranges

Record = dict[str, Any]
# The share of the usual speed below which a rank is slow. Ranks on CPUs compete for cores, and vary
# far more.
_SLOW_GPU = 0.8
_SLOW_CPU = 0.4
_SLOW_GROUP = 1 / 3
_MOST_LISTED = 6
_FACTS = (
    "launch",
    "versions",
    "device",
    "visible_gpus",
    "backends",
    "kernels",
    "fp8",
    "environment",
)


def report(records: Sequence[Record], layout: Layout, *, strict: bool) -> dict[str, Any]:
    """What `doctor --json` prints.

    Facts are rank 0's; where another rank's differ, a finding says so.
    """
    job = _Job(records)
    checks = (
        job.broken_imports,
        job.untested_torch,
        job.failed_kernels,
        job.wrong_groups,
        job.differences,
        job.placement,
        job.hidden_gpus,
        job.shared_triton_caches,
        job.slowness,
    )
    findings = [finding for check in checks for finding in check()]
    findings.sort(key=lambda finding: finding["level"])
    return {
        "ok": not any(strict or finding["level"] == "error" for finding in findings),
        **{key: records[0][key] for key in _FACTS},
        "layout": {axis: getattr(layout, axis) for axis in ("world_size", "tp", "cp", "dp", "pp")},
        "ranks": [
            {"rank": r, "host": record["host"], "gflops": record["gflops"]}
            for r, record in enumerate(records)
        ],
        "groups": {name: job.summary(name) for name in job.groups},
        "findings": findings,
    }


class _Job:
    def __init__(self, records: Sequence[Record]) -> None:
        self.records = records
        self.groups: dict[str, dict[int, list[int]]] = {}  # by role and first member: the members
        for rank, record in enumerate(records):
            for name, probe in record["groups"].items():
                self.groups.setdefault(name, {}).setdefault(probe["first"], []).append(rank)

    def summary(self, name: str) -> dict[str, Any]:
        probes = [record["groups"][name] for record in self.records if name in record["groups"]]
        rates = [self._rate(name, members) for members in self.groups[name].values()]
        return {
            **{key: probes[0][key] for key in ("size", "backend", "communicator")},
            "count": len(rates),
            "proved": all(probe["sum_is_right"] and not probe["wrong"] for probe in probes),
            "latency_us": statistics.median(probe["latency_us"] for probe in probes),
            "gb_per_s": statistics.median(rates),
            "slowest_gb_per_s": min(rates),
        }

    def broken_imports(self) -> Iterator[Record]:
        shadows = _holders(
            (rank, text) for rank, record in enumerate(self.records) for text in record["shadows"]
        )
        for text, ranks in shadows.items():
            yield self._finding("error", "shadow", ranks, f"On {self._who(ranks)}, {text}")
        for text, ranks in self._by_value("import_error").items():
            if text is not None:
                yield self._finding(
                    "error",
                    "import",
                    ranks,
                    f"On {self._who(ranks)}, importing our layers raised {text}",
                )

    def untested_torch(self) -> Iterator[Record]:
        versions = _holders(enumerate(record["versions"].get("torch") for record in self.records))
        for version, ranks in versions.items():
            if version is not None and (text := why_untested(version)) is not None:
                yield self._finding("warning", "untested", ranks, f"On {self._who(ranks)}, {text}")

    def failed_kernels(self) -> Iterator[Record]:
        checks = (
            (rank, check)
            for rank, record in enumerate(self.records)
            for check in record["kernels"].items()
        )
        for (name, fault), ranks in _holders(checks).items():
            if fault is not None:
                text = (
                    f"On {self._who(ranks)}, the kernel {name} failed its check: {fault}. A slower "
                    "one will serve."
                )
                yield self._finding("warning", "kernel", ranks, text)

    def wrong_groups(self) -> Iterator[Record]:
        for name in self.groups:
            probes = {
                rank: record["groups"][name]
                for rank, record in enumerate(self.records)
                if name in record["groups"]
            }
            if ranks := [rank for rank, probe in probes.items() if probe["wrong"]]:
                wrong = probes[ranks[0]]["wrong"]
                expected = ranges(wrong["expected"])
                reached = ranges(wrong["reached"])
                text = (
                    f"The {name} group is wrong on {self._who(ranks)}: it reached {reached}, not "
                    f"{expected}."
                )
                yield self._finding("error", "members", ranks, text)
            if ranks := [rank for rank, probe in probes.items() if not probe["sum_is_right"]]:
                text = f"An all-reduce on the {name} group gave a wrong sum on {self._who(ranks)}."
                yield self._finding("error", "sum", ranks, text)

    def differences(self) -> Iterator[Record]:
        for key, level, absent in (
            ("versions", "error", "not installed"),
            ("environment", "warning", "unset"),
        ):
            for name in dict.fromkeys(name for record in self.records for name in record[key]):
                values = (record[key].get(name) for record in self.records)
                yield from self._odd_ones(
                    level, key, name, (absent if value is None else value for value in values)
                )
        yield from self._odd_ones(
            "warning", "device", "The device", (record["device"] for record in self.records)
        )
        counts = (record["visible_gpus"] for record in self.records)
        yield from self._odd_ones("warning", "device", "The number of visible GPUs", counts)
        chosen = (record["backends"].get("auto", {}).get("name") for record in self.records)
        yield from self._odd_ones("warning", "backend", "The layers' back end", chosen)

    def placement(self) -> Iterator[Record]:
        ranks = self._by_value("host_is_loopback").get(True)
        if ranks and len(self._by_value("host")) > 1:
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

    def hidden_gpus(self) -> Iterator[Record]:
        """NCCL reaches a peer on the same host through its GPU, which a cgroup may hide."""
        hosts = self._by_value("host")
        for binding, bound in self._by_value("gpu_binding").items():
            ranks = [
                rank
                for rank in bound
                if 0 < self.records[rank]["visible_gpus"] < len(hosts[self.records[rank]["host"]])
            ]
            if binding is not None and ranks:
                text = (
                    f"On {self._who(ranks)}, Slurm hides the GPUs of the host's other ranks "
                    f"({binding}). Where cgroups enforce that, NCCL fails or does without NVLink. "
                    "Ask for --gpus-per-node in place of --gpus-per-task, or add --gpu-bind=none."
                )
                yield self._finding("warning", "hidden GPUs", ranks, text)

    def shared_triton_caches(self) -> Iterator[Record]:
        for cache, ranks in self._by_value("shared_triton_cache").items():
            if cache is not None:
                text = (
                    f"On {self._who(ranks)}, Triton's cache is {cache}. Hosts that compile into "
                    'one folder at once can fail with "Stale file handle". Set TRITON_CACHE_DIR '
                    "to a folder on each host's own disk."
                )
                yield self._finding("warning", "Triton cache", ranks, text)

    def slowness(self) -> Iterator[Record]:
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
                for firsts in _holders(spans).values():
                    yield from self._slow_groups(name, [groups[first] for first in firsts])

    def _slow_groups(self, name: str, groups: list[list[int]]) -> Iterator[Record]:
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
        self, level: str, kind: str, name: str, values: Iterable[Any]
    ) -> Iterator[Record]:
        camps = sorted(_holders(enumerate(values)).items(), key=lambda camp: -len(camp[1]))
        (usual, most), *others = camps
        if others:
            shown = "; ".join(
                f"{value} on {self._who(ranks)}" for value, ranks in others[:_MOST_LISTED]
            )
            rest = (
                f"; {len(others) - _MOST_LISTED} more values" if len(others) > _MOST_LISTED else ""
            )
            odd = [rank for _, ranks in others for rank in ranks]
            yield self._finding(
                level, kind, odd, f"{name} is {shown}{rest}, but {usual} on {name_ranks(most)}."
            )

    def _rate(self, name: str, members: list[int]) -> float:
        return min(self.records[rank]["groups"][name]["gb_per_s"] for rank in members)

    def _by_value(self, key: str) -> dict[Any, list[int]]:
        return _holders(enumerate(record[key] for record in self.records))

    def _hosts(self, ranks: Iterable[int]) -> list[str]:
        return list(dict.fromkeys(self.records[rank]["host"] for rank in sorted(ranks)))

    def _who(self, ranks: Collection[int]) -> str:
        return f"{name_ranks(ranks)} ({listed(self._hosts(ranks), _MOST_LISTED)})"

    def _finding(self, level: str, kind: str, ranks: Collection[int], message: str) -> Record:
        return {
            "level": level,
            "kind": kind,
            "ranks": sorted(ranks),
            "hosts": self._hosts(ranks),
            "message": message,
        }


def _holders(pairs: Iterable[tuple[int, Any]]) -> dict[Any, list[int]]:
    holders = defaultdict(list)
    for rank, value in pairs:
        holders[value].append(rank)
    return holders
