"""Checking a layout against one process."""

from .recorder import Recorder
from .recording import Recording
from .run import verify
from .runs import compare_runs, reference_of

__all__ = ["Recorder", "Recording", "compare_runs", "reference_of", "verify"]
