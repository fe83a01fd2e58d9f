"""Stand-ins for the `parallel_state` modules of other libraries."""

from . import apex

__all__ = ["apex"]
