"""The messages between a dry run's ranks and its matcher."""

from typing import NamedTuple

from .._terminal import in_units

SOCKET = "matcher"  # in the job's folder
FINISHED_FLAGS = "finished-{rank}"  # there too, with a byte for each of the rank's launches
MOST_LAUNCHES = 2**28  # of one rank

OperationKey = tuple["Channel", int]
Incoming = dict[int, bytes]  # what one operation receives, by sender
LaunchResults = dict[int, dict[int, Incoming]]  # by a launch's number and an operation's position


class Channel(NamedTuple):
    """Operations that pair up by their order: a group's collectives, or sends with one tag."""

    communicator: str
    ranks_hash: int  # of the members, or of the sender and the receiver
    tag: int | None = None  # None for collectives

    @property
    def is_for_sends(self) -> bool:
        return self.tag is not None


class RankOperation(NamedTuple):
    """One rank's part in a collective, or one end of a send.

    Attributes:
        key: Its channel, and its number there. Operations with equal keys are matched.
        parties: The running ranks that take part. One that sends to itself stands twice.
        signature: What all parties must agree on, such as "all_reduce(sum) of 4 float32".
        group: The group, in words.
        outgoing: The bytes for each running rank, if they are computed.
    """

    key: OperationKey
    parties: tuple[int, ...]
    signature: str
    group: str
    source_line: str
    outgoing: dict[int, bytes]
    is_receive: bool = False

    def __str__(self) -> str:
        return f"{self.signature} on {self.group}, at {self.source_line}"


class Launch(NamedTuple):
    """Operations that start together, once the rank's launches in `after` have finished.

    Attributes:
        steps: How many steps the rank's optimisers have taken before it.
        keeps_order: Whether all ranks must launch it in one order with their other such launches.
    """

    rank: int
    number: int
    after: list[int]
    operations: list[RankOperation]
    steps: int
    keeps_order: bool


class LaunchWait(NamedTuple):
    """A thread's request to be answered, with `LaunchResults`, once these launches have finished.

    Attributes:
        holds_up_rank: False if another thread of the rank may go on.
    """

    rank: int
    launches: list[int]
    holds_up_rank: bool


class JobFailed(Exception):
    """The ranks hang or disagree, or one has met a problem. Its arguments are sentences."""


class OutOfMemory(JobFailed):
    @classmethod
    def of(cls, rank: int, line: object, owner: str, wanted: int, lacking: int) -> "OutOfMemory":
        """For a request of `wanted` bytes by torch or NCCL."""
        reason = f"{in_units(lacking)} more than was free"
        if lacking <= 0:
            reason = "more than the script lets torch take"
        return cls(
            f"Out of memory on rank {rank} at {line}: {owner} needs {in_units(wanted)}, {reason}."
        )
