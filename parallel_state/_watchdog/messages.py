"""The messages between the ranks and the coordinator, and their form as JSON."""

import itertools
import json
from typing import Literal, NamedTuple

FailureKind = Literal["stopped", "died", "silent", "raised", "stalled"]
Runs = list[tuple[int, int, int]]  # ranges of ranks, which keep a large group's message short


class Wait(NamedTuple):
    """A communication that a rank has begun, and that has not ended well."""

    channel: str  # the same on all ranks that take part
    place: str  # such as "on the 'tp' group"
    operation: str
    number: int | None  # on its channel, from 1; sends and receives have none
    runs: Runs  # the ranks that must enter it, or a transfer's peers; none if they are not known
    age: float = 0.0
    inputs: str = ""
    is_overdue: bool = False

    @property
    def ranks(self) -> list[int]:
        return list(itertools.chain.from_iterable(range(*run) for run in self.runs))


class Status(NamedTuple):
    """What one rank is waiting for, and how far it has come: its answer to "send_status"."""

    waits: list[Wait]  # the oldest on each channel, in the order of their beginning
    entered: dict[str, int]  # by channel, the number of its latest collective
    transfers: dict[str, int]  # how many sends and receives it has begun, under `transfer_key`
    stack: str


class HangReport(NamedTuple):
    """Why a job ends, or would under `abort=True`. A rank sends one to have the job stopped."""

    kind: FailureKind
    headline: str
    details: str = ""
    exit_status: int = 1


class RankFailure(NamedTuple):
    """An exception that has left a rank's `watchdog` block."""

    text: str
    exit_status: int = 1
    is_secondary: bool = False  # a communication failed, so the cause lies with another rank


class Hello(NamedTuple):
    """A rank's first message. The password tells it from other programs that connect."""

    rank: int
    host: str
    password: str


class LeftBlock(NamedTuple):
    """A rank has left the `watchdog` block. From the coordinator: all have, with this status."""

    exit_status: int
    failure: RankFailure | None = None


Message = (
    Literal["heartbeat", "stalled", "send_status", "bye"] | Hello | Status | HangReport | LeftBlock
)


def encode(message: Message) -> bytes:
    """`message` as JSON. Unlike a pickle, that cannot run code in the process that reads it."""
    return json.dumps([type(message).__name__, message]).encode()


def decode(data: bytes) -> Message | None:
    """The message that `encode` has made `data` of, or None for JSON of another form."""
    match json.loads(data):
        case ["str", word]:
            return word
        case ["Hello", [int(rank), str(host), str(password)]]:
            return Hello(rank, host, password)
        case ["Status", [waits, *others]]:
            return Status([Wait(*wait) for wait in waits], *others)
        case ["HangReport", fields]:
            return HangReport(*fields)
        case ["LeftBlock", [exit_status, failure]]:
            return LeftBlock(exit_status, failure and RankFailure(*failure))
    return None


def transfer_key(channel: str, operation: str, peer: int | None) -> str:
    """The key under which `Status.transfers` counts a send or receive. None is any peer."""
    return f"{channel} {operation} {peer}"
