"""A whole model's training step: data parallelism, pipelines, gradient sums and clipping."""

from .balancer import Balancer
from .clipping import clip_grad_norm_
from .data_parallel import data_parallel
from .gradient_sync import GradientSync
from .meter import StepMeter, StepReport
from .optim import GradScaler, WholeTensorOptimizer
from .pipeline import Pipeline, check_microbatches
