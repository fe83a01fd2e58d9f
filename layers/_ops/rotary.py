"""Rotary position embeddings."""

import torch
from torch import nn

from parallel_state._errors import ArgumentError
from parallel_state._text import whole_number


class RotaryPositionEmbedding(nn.Module):
    """Makes the angles that a `TransformerLayer` takes as `rotary_pos_emb`.

    Args:
        dim: The size of an attention head.
        rotary_percent: The fraction of each head that is rotated.
    """

    def __init__(
        self, dim: int, rotary_percent: float = 1.0, *, rotary_base: float = 10000.0
    ) -> None:
        super().__init__()
        self.dim, self.rotary_base = int(whole_number("dim", dim) * rotary_percent), rotary_base
        if self.dim % 2 or not 0 < self.dim <= dim:
            raise ArgumentError(
                f"dim={dim} and rotary_percent={rotary_percent} rotate {self.dim} values, but they "
                f"are rotated in pairs. Make it an even number from 2 to {dim}."
            )

    def forward(
        self, max_seq_len: int, offset: int = 0, *, device: torch.device | None = None
    ) -> torch.Tensor:
        """Float32 angles, [max_seq_len, 1, 1, dim].

        Under context parallelism, ask for the whole sequence.
        """
        # Not a buffer, which `.bfloat16()` would round and `to_empty()` would lose.
        rates = 1 / self.rotary_base ** (
            torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim
        )
        angles = (
            torch.arange(offset, offset + max_seq_len, dtype=torch.float32, device=device)[:, None]
            * rates
        )
        return angles.repeat(1, 2)[:, None, None]
