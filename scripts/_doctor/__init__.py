"""The parts of the `doctor` command."""

from . import examination, findings, terminal

__all__ = ["examination", "findings", "terminal"]
