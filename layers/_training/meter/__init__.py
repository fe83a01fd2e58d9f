"""`StepMeter`: a run's speed, its memory and its slowest rank."""

from .meter import StepMeter, StepReport
