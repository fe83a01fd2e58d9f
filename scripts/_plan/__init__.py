"""The parts of the `plan` command. None of them imports torch."""

from . import svg, terminal
from .advice import advise
from .placement import PlacementPlan
from .suggestions import layout_or_suggestions
