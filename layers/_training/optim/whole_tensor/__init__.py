"""An optimiser that steps on whole tensors, each on one rank."""

from .optimizer import WholeTensorOptimizer
