"""The parts of the `plan` command. None of them imports torch."""

from . import fit, model, svg, terminal
from .model import count

__all__ = ["count", "fit", "model", "svg", "terminal"]
