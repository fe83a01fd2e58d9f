"""The parts of the `train` command."""

from .checkpoints import check_folders
from .flag_checks import check_fit, check_log_file
from .loop import train
from .progress import describe_run
