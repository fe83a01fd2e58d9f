"""Fused parallel layers that compute what one process would, and the tools to train them."""

import typing as _typing

from fp8 import autocast, fp8_autocast
from parallel_state._unimplemented import stand_ins as _stand_ins

from . import _te_functions, distributed, mappings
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
    InferenceParams,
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
from ._te_functions import (
    fp8_model_init,
    get_cudnn_version,
    get_default_recipe,
    get_device_compute_capability,
    is_bf16_available,
    is_fp8_available,
    is_fp8_block_scaling_available,
    is_fp8_ue5m3_available,
    is_mxfp8_available,
    is_nvfp4_available,
    quantized_model_init,
)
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
    "InferenceParams",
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
    "distributed",
    "fp8_autocast",
    "fp8_model_init",
    "from_pretrained",
    "full_state_dict",
    "get_cudnn_version",
    "get_default_recipe",
    "get_device_compute_capability",
    "is_bf16_available",
    "is_fp8_available",
    "is_fp8_block_scaling_available",
    "is_fp8_ue5m3_available",
    "is_mxfp8_available",
    "is_nvfp4_available",
    "linear_cross_entropy",
    "load_checkpoint",
    "load_full_state_dict",
    "mappings",
    "normal_init",
    "parallelize",
    "quantized_model_init",
    "reshard",
    "save_checkpoint",
    "save_pretrained",
    "split_sequence",
    "verify",
    "vocab_parallel_cross_entropy",
]

if not _typing.TYPE_CHECKING:  # or a type checker would accept any name
    __getattr__ = _stand_ins(__name__, _te_functions.NAMES_BY_ADVICE)
