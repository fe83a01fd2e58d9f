"""The one writer of the reports that name a rank which is late, has failed or has died."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta

from .._errors import AgreementError
from .._validation import listed, name_ranks
from .call_log import RankRecord, SharedCall

#: How long a call waits for a rank before it warns.
WARN_AFTER = timedelta(minutes=1)

_MOST_PLACES = 12
_MOST_HOSTS = 6
_MUST_CALL = "Every rank must make this call: look for a crash or another code path there"
_IN_ANOTHER_PASS = (
    "They made the call before this one, so they may be waiting in a forward or backward pass that "
    "other replicas left out. For different numbers of microbatches use Pipeline, skip no backward "
    "pass, and under FSDP2 keep branches inside a unit."
)

Records = Mapping[int, RankRecord]  # by global rank


def missing_from(call: SharedCall, records: Records) -> list[int]:
    """The ranks whose records do not say that they have begun `call`."""
    return [rank for rank in call.ranks if _count(records, rank, call) < call.number]


def still_waiting(
    call: SharedCall, missing: Collection[int], records: Records, waited: float, limit: timedelta
) -> list[str]:
    """The warning for a call that has `waited` for some seconds. Empty if no rank is missing."""
    if not missing:
        return []
    return [
        f"{call.name} is still waiting for {name_ranks(missing)} after {waited:.3g} s. It gives up "
        f"at {round(limit.total_seconds(), 1):g} s. Every rank must make this call.",
        *hosts_of(missing, records),
        *_last_calls(call, missing, records),
    ]


def did_not_arrive(
    call: SharedCall, missing: Collection[int], records: Records, limit: timedelta, argument: str
) -> list[str]:
    """Why a call has given up. `argument` is the one that sets its `limit`."""
    return [
        f"After {round(limit.total_seconds(), 1):g} s, {name_ranks(missing)} of {len(call.ranks)} "
        f"had not arrived. {_MUST_CALL}, or raise {argument}.",
        *hosts_of(missing, records),
        *_last_calls(call, missing, records),
    ]


def collective_failed(call: SharedCall, earlier: Records, records: Records) -> list[str]:
    """Why a collective inside `call` has failed, from two readings of the ranks' records.

    A rank that is waiting publishes again and again. One whose record stands still has stopped.
    """
    missing = missing_from(call, records)
    unchanged = {rank for rank, record in records.items() if record == earlier.get(rank)}
    stopped = [rank for rank in unchanged.difference(missing) if records[rank].is_waiting]
    lines = []
    if missing:
        lines.append(f"No word came from {name_ranks(missing)} of {len(call.ranks)}. {_MUST_CALL}.")
    if stopped:
        lines.append(f"Inside the call, {name_ranks(stopped)} raised, died or froze.")
    return lines + hosts_of(missing + stopped, records) + _last_calls(call, missing, records)


def hosts_of(ranks: Collection[int], records: Records) -> list[str]:
    """A line with the hosts of `ranks`, if any is known."""
    by_host = _grouped({rank: records[rank].host for rank in ranks if rank in records})
    places = [f"{host} ({names})" for host, names in by_host.items()]
    return [f"Look at: {listed(places, _MOST_PLACES)}."] if places else []


def silent_hosts(expected: Sequence[str], arrived: Records) -> list[str]:
    """A line with those of the scheduler's hosts from which no rank has arrived."""
    seen = {record.host.partition(".")[0] for record in arrived.values()}
    names = [host.partition(".")[0] for host in expected]
    silent = [name for name in names if name not in seen]
    # If the scheduler's names are not the hosts' own, they tell nothing.
    if silent and seen <= set(names):
        return [f"No rank came from {listed(silent, _MOST_PLACES)}."]
    return []


def on_hosts(ranks: Collection[int], hosts: Mapping[int, str]) -> str:
    """Name ranks with their hosts: `ranks 8-15 on gpu04`."""
    places = list(dict.fromkeys(hosts[rank] for rank in sorted(ranks) if rank in hosts))
    return name_ranks(ranks) + (f" on {listed(places, _MOST_HOSTS)}" if places else "")


def died(ranks: Collection[int], hosts: Mapping[int, str]) -> str:
    return f"{on_hosts(ranks, hosts)} died without a word (killed, out of memory, or crashed)"


def fell_silent(ranks: Collection[int], hosts: Mapping[int, str], seconds: float) -> str:
    cause = "frozen, cut off, or its host is down"
    return f"{on_hosts(ranks, hosts)} gave no sign of life for {seconds:.0f} s ({cause})"


def took_too_long(ranks: Collection[int], seconds: float) -> str:
    return f"{name_ranks(ranks)} took more than {seconds:g} s. See if its disk hangs"


def raised(name: str, rank: int, stage: int, error: Exception) -> str:
    """What the other ranks are told of the `error` with which one has left the call `name`."""
    return (
        f"{name} failed on rank {rank}, of pipeline rank {stage}, with {type(error).__name__}: "
        f"{error}\nThat rank has the traceback. The groups are closed, so that none waits for it."
    )


def called_another(call: SharedCall, other: str, lines: list[str]) -> AgreementError:
    """The error of a rank that waits in `call`, while the others have given up on it in `other`."""
    heading = f"{call.name} failed, because other ranks called {other} instead."
    return AgreementError("\n".join([heading, *lines]))


def lost_store(name: str, rank: int) -> AgreementError:
    return AgreementError(
        f"{name}: rank {rank} lost the store while it waited for the other ranks. The process that "
        "hosts it (rank 0, or the launcher) has probably died or is frozen: read its log."
    )


def _last_calls(call: SharedCall, missing: Collection[int], records: Records) -> list[str]:
    """Where the missing ranks were last seen, and the likely cause if that is one step before."""
    by_call = _grouped({rank: records[rank].call for rank in missing if rank in records})
    places = [f"{names} at {name}" for name, names in by_call.items()]
    lines = [f"Last seen: {listed(places, _MOST_PLACES)}."] if places else []
    is_later_step = call.channel != call.scope and call.number > 1
    if is_later_step and any(_count(records, rank, call) == call.number - 1 for rank in missing):
        lines.append(_IN_ANOTHER_PASS)
    return lines


def _count(records: Records, rank: int, call: SharedCall) -> int:
    return records[rank].counts.get(call.channel, 0) if rank in records else 0


def _grouped(values: Mapping[int, str]) -> dict[str, str]:
    """From each rank's value to the names of the ranks that have each value."""
    holders = defaultdict(list)
    for rank in sorted(values):
        holders[values[rank]].append(rank)
    return {value: name_ranks(ranks) for value, ranks in holders.items()}
