"""`python -m parallel_state_cli`, and `torchrun -m parallel_state_cli`."""

import sys

from ._main import main

sys.exit(main())
