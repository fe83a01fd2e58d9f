"""The gradient sums at the end of a step: of tied weights, of experts, and deferred ones."""

from .sync import GradientSync, PipelineGradientSync
