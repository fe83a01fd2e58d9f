"""What each rank sends to rank 0, and the report that `doctor --json` prints. All are JSON."""

from typing import Any, Literal, TypedDict

Level = Literal["error", "warning"]  # an error will break a job; a warning may only slow it


class BackendAvailability(TypedDict):
    name: str | None  # of the back end that serves a request, if any does
    reason: str


class GroupTiming(TypedDict):
    communicator: str  # the first role that uses it
    backend: str
    latency_us: float
    gb_per_s: float
    sum_is_right: bool


class GroupProbe(GroupTiming):
    """One rank's test of its group for one role."""

    first: int  # its first member, which tells it from the role's other groups
    size: int
    wrong: dict[str, list[int]] | None  # the "expected" and the "reached" members, if they differ


class Installation(TypedDict):
    """The facts that the report gives for rank 0. A finding says where another rank's differ."""

    launch: dict[str, Any]  # the fields of a `LaunchInfo`
    versions: dict[str, str | None]
    device: str
    visible_gpus: int
    backends: dict[str, BackendAvailability]  # by the `backend` that was asked for
    kernels: dict[str, str | None]  # each one's fault, or None if it passed its check
    fp8: str
    environment: dict[str, str]


class DoctorRecord(Installation):
    """All that one rank has found out."""

    host: str
    host_is_loopback: bool
    gpu_binding: str | None
    shared_triton_cache: str | None
    shadows: list[str]
    import_error: str | None
    gflops: float
    groups: dict[str, GroupProbe]  # by role


class RankSpeed(TypedDict):
    rank: int
    host: str
    gflops: float


class RoleSummary(TypedDict):
    """The probes of all groups of one role."""

    size: int
    backend: str
    communicator: str
    count: int
    proved: bool
    latency_us: float
    gb_per_s: float
    slowest_gb_per_s: float


class DoctorFinding(TypedDict):
    level: Level
    kind: str
    ranks: list[int]
    hosts: list[str]
    message: str


class DoctorReport(Installation):
    ok: bool
    layout: dict[str, int]
    ranks: list[RankSpeed]
    groups: dict[str, RoleSummary]
    findings: list[DoctorFinding]
