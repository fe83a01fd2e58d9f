"""Fused parallel layers that compute what one process would, and the tools to train them."""

from . import mappings
from ._checkpoint.load import load_checkpoint
from ._checkpoint.save import save_checkpoint
from ._modules.embedding import VocabParallelEmbedding
from ._modules.gpt import GPT
from ._modules.linear import LayerNormLinear, Linear
from ._modules.mlp import LayerNormMLP
from ._modules.norm import LayerNorm, RMSNorm
from ._modules.transformer import TransformerLayer
from ._ops.cross_entropy import vocab_parallel_cross_entropy
from ._ops.recompute import checkpoint
from ._ops.rotary import RotaryPositionEmbedding
from ._ops.sequence import split_sequence
from ._training.clipping import clip_grad_norm_
from ._training.data_parallel import data_parallel
from ._training.full_state import full_state_dict, load_full_state_dict
from ._training.gradient_sync import GradientSync
from ._training.pipeline import Pipeline
from ._training.replicas import check_replicas
from ._verify.run import verify

__all__ = [
    "GPT",
    "GradientSync",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "Pipeline",
    "RMSNorm",
    "RotaryPositionEmbedding",
    "TransformerLayer",
    "VocabParallelEmbedding",
    "check_replicas",
    "checkpoint",
    "clip_grad_norm_",
    "data_parallel",
    "full_state_dict",
    "load_checkpoint",
    "load_full_state_dict",
    "mappings",
    "save_checkpoint",
    "split_sequence",
    "verify",
    "vocab_parallel_cross_entropy",
]
