"""Fused parallel layers that compute what one process would, and the tools to train them."""

from fp8 import autocast, fp8_autocast

from . import mappings
from ._checkpoint import (
    Checkpoints,
    full_state_dict,
    load_checkpoint,
    load_full_state_dict,
    reshard,
    save_checkpoint,
)
from ._checks.audit import check_replicas
from ._checks.verify import verify
from ._convert import from_pretrained, parallelize, save_pretrained
from ._models import GPT
from ._modules import (
    DotProductAttention,
    Dropout,
    GroupedLinear,
    LayerNorm,
    LayerNormLinear,
    LayerNormMLP,
    Linear,
    MoE,
    MultiheadAttention,
    RMSNorm,
    RotaryPositionEmbedding,
    TransformerLayer,
    VocabParallelEmbedding,
    declare,
    normal_init,
)
from ._ops import checkpoint, linear_cross_entropy, split_sequence, vocab_parallel_cross_entropy
from ._training import (
    Balancer,
    GradientSync,
    GradScaler,
    Pipeline,
    StepMeter,
    WholeTensorOptimizer,
    clip_grad_norm_,
    data_parallel,
)

__all__ = [
    "GPT",
    "Balancer",
    "Checkpoints",
    "DotProductAttention",
    "Dropout",
    "GradScaler",
    "GradientSync",
    "GroupedLinear",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "MoE",
    "MultiheadAttention",
    "Pipeline",
    "RMSNorm",
    "RotaryPositionEmbedding",
    "StepMeter",
    "TransformerLayer",
    "VocabParallelEmbedding",
    "WholeTensorOptimizer",
    "autocast",
    "check_replicas",
    "checkpoint",
    "clip_grad_norm_",
    "data_parallel",
    "declare",
    "fp8_autocast",
    "from_pretrained",
    "full_state_dict",
    "linear_cross_entropy",
    "load_checkpoint",
    "load_full_state_dict",
    "mappings",
    "normal_init",
    "parallelize",
    "reshard",
    "save_checkpoint",
    "save_pretrained",
    "split_sequence",
    "verify",
    "vocab_parallel_cross_entropy",
]
