"""What a dry run has been asked for."""

from dataclasses import dataclass

from .._script import Script

VALUES = ("none", "small", "all")
GPUS_PER_HOST = 8  # as in null_gpu.c


@dataclass(frozen=True)
class Options:
    """They travel to the job's process as JSON.

    Attributes:
        ranks: Those that run, in ascending order.
        values: One of `VALUES`: which results are computed.
        json_descriptor: That of an open file for the report.
    """

    world: int
    ranks: list[int]
    values: str
    script: Script  # a list, once it has travelled
    json_descriptor: int | None = None
