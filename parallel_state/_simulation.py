"""The one thing that the library knows of `parallel-state dry-run`."""

import os

#: Whether other ranks and kernels may not be real. Then nothing may wait for another rank outside
#: a collective, judge a kernel by its values, or store a model.
IS_SIMULATED = os.environ.get("PARALLEL_STATE_SIMULATED") == "1"
