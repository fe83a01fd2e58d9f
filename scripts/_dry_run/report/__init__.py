"""A dry run's report: on the screen, as JSON, and as a timeline. Needs no torch."""

from .report import DryRunReport
