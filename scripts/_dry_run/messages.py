"""What ranks send to the matcher."""

from collections.abc import Hashable
from typing import NamedTuple

SOCKET = "matcher"  # in the job's folder
MOST_LAUNCHES = 2**28  # of one rank


def finished_flags_name(rank: int) -> str:
    """The file in the job's folder that has a byte for each of the rank's launches."""
    return f"finished-{rank}"


class Operation(NamedTuple):
    """One rank's part in a collective, or one end of a send.

    Attributes:
        key: Operations with equal keys meet.
        parties: The running ranks that take part. One that sends to itself stands twice.
        signature: What all parties must agree on, such as "all_reduce(sum) of 4 float32".
        group: The group, in words.
        outgoing: The bytes for each running rank, if they are computed.
    """

    key: Hashable
    parties: tuple[int, ...]
    signature: str
    group: str
    source_line: str
    outgoing: dict[int, bytes]


class Launch(NamedTuple):
    """Operations that start together, once the rank's launches in `after` have finished."""

    rank: int
    number: int
    after: list[int]
    operations: list[Operation]


class Wait(NamedTuple):
    """A thread stops until these launches have finished.

    The answer has, for each launch and each of its operations, the incoming bytes by their sender.

    Attributes:
        holds_up_rank: False if another thread of the rank may go on.
    """

    rank: int
    launches: list[int]
    holds_up_rank: bool


class Problem(NamedTuple):
    """Why the job cannot go on."""

    text: str


Incoming = dict[int, bytes]
