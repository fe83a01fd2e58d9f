"""What this machine has room for."""

import os

from parallel_state import ArgumentError

_LEAST_BYTES_OF_A_RANK = 32 << 20  # beside what it shares with the process that forked it


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def check_local_ranks(count: int) -> None:
    most = memory_bytes() // _LEAST_BYTES_OF_A_RANK
    if count > most:
        raise ArgumentError(
            f"This layout has {count:,} ranks, but this machine's {memory_bytes() / 1e9:.1f} GB "
            f"hold at most {most:,}. Use fewer, or start it on several machines with a launcher."
        )
