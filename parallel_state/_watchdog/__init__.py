"""Ending a hang with a report of who waits for whom.

Each rank has a thread that works while the main one is stuck in a collective. It follows the rank's
communications (`observer`), and keeps a connection (`lines`) to a `hub` on rank 0. When a rank has
waited too long, raised or fallen silent, the hub asks all for their `status`, and writes a
`report`.
"""

from .diagnosis import HangReport, RankFailure
from .rank_monitor import RankMonitor, exit_now, watchdog

__all__ = ["HangReport", "RankFailure", "RankMonitor", "exit_now", "watchdog"]
