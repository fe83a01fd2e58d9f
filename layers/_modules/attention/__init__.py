"""The attention half of a transformer layer."""

from .heads import Heads
from .self_attention import SelfAttention
from .settings import AttentionSettings

__all__ = ["AttentionSettings", "Heads", "SelfAttention"]
