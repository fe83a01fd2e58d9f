"""All that the library knows of the commands that run a user's script."""

import os

#: Whether other ranks and kernels may not be real. Then nothing may wait for another rank outside
#: a collective, judge a kernel by its values, or store a model.
IS_SIMULATED = os.environ.get("PARALLEL_STATE_SIMULATED") == "1"

#: Whether the user's script runs with no sandbox. Saves then make their checks, and neither they
#: nor pruning change a file.
NO_SAVES = os.environ.get("PARALLEL_STATE_NO_SAVES") == "1"
