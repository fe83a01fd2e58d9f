"""The parts of the `doctor` command."""

from .examination import examine
