"""Checking that a layout trains the same model as one process, by running both.

The `model_*` files are `layers.verify`, which builds a model twice in one program. The `script_*`
files are `parallel-state verify SCRIPT`, which records two runs of a script. Both reduce a run to
a `StepRecord` for each step, which `compare.py` measures and `report.py` puts into words.
"""

from .model_check import verify
from .script_check import compare_runs, reference_of
from .script_hooks import Recorder
from .script_recording import Recording
