"""Running a user's script, for `dry-run` and `verify`. Importing this folder loads no torch."""

from .isolation import run_isolated
from .script import NO_SAVES, Script, add_script_flags, free_port, torchrun_variables
from .source_lines import SourceLine, current_line
