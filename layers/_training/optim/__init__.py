"""The optimiser's side of a step: loss scaling, and stepping on whole tensors."""

from .grad_scaler import GradScaler, LossScale
from .whole_tensor import WholeTensorOptimizer
