"""The parts of the `train` command. `verify` uses its trainer too."""

from .checkpoints import check_folders
from .data import Text
from .flag_checks import check_fit, check_log_file
from .loop import train
from .progress import describe_run
from .trainer import Trainer
