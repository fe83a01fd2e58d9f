"""What this machine has room for."""

import os

from parallel_state import ArgumentError

_LEAST_BYTES_OF_A_RANK = 32 << 20  # beside what it shares with the process that forked it


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def check_local_ranks(
    count: int,
    bytes_each: int = _LEAST_BYTES_OF_A_RANK,
    fix: str = "Use fewer, or start it on several machines with a launcher.",
) -> None:
    most = memory_bytes() // bytes_each
    if count > most:
        raise ArgumentError(
            f"This layout has {count:,} ranks, but this machine's {memory_bytes() / 1e9:.1f} GB "
            f"hold at most {most:,}. {fix}"
        )
