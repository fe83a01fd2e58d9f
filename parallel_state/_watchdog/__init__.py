"""The watchdog, which ends a hang with a report of who waits for whom.

Each rank has a thread (`rank_monitor`) that works while the main one is stuck in a collective. It
follows a cheap summary of torch's flight recorder, and reads the whole only when something has
stood still (`observer`). It keeps a `connection` of its own to a `coordinator` on rank 0, whose
closing shows a death at once. When a rank has waited too long, raised or fallen silent, the
coordinator asks all ranks for their status, and writes a `diagnosis`.
"""

from .messages import HangReport, RankFailure
from .rank_monitor import RankMonitor, exit_now, watchdog
