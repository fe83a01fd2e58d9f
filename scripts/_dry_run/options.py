"""What a dry run has been asked for."""

from dataclasses import dataclass

VALUES = ("none", "small", "all")
GPUS_PER_HOST = 8  # as in null_gpu.c


@dataclass(frozen=True)
class Options:
    """They travel to the job's process as JSON.

    Attributes:
        ranks: Those that run, in ascending order.
        values: One of `VALUES`: which results are computed.
        command: The script or the module, and its arguments.
        json_descriptor: That of an open file for the report.
    """

    world: int
    ranks: list[int]
    values: str
    command: list[str]
    is_module: bool = False
    json_descriptor: int | None = None
