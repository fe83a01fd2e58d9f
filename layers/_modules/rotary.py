"""Rotary position embeddings."""

import torch
from torch import nn

from parallel_state import ArgumentError
from parallel_state._checks import whole_number


class RotaryPositionEmbedding(nn.Module):
    """Makes the angles that a `TransformerLayer` takes as `rotary_pos_emb`.

    Example:
        angles = layers.RotaryPositionEmbedding(head_size)(sequence_length)
        y = layer(x, rotary_pos_emb=angles)

    Args:
        dim: The size of an attention head.
        rotary_percent: The fraction of each head that is rotated.
        rotary_base: Pair `i` turns by `rotary_base ** (-2 * i / dim)` from one position to the
            next.
    """

    def __init__(
        self, dim: int, rotary_percent: float = 1.0, *, rotary_base: float = 10000.0
    ) -> None:
        super().__init__()
        self.dim = int(whole_number("dim", dim) * rotary_percent)
        self.rotary_base = rotary_base
        if self.dim % 2 or not 0 < self.dim <= dim:
            raise ArgumentError(
                f"dim={dim} and rotary_percent={rotary_percent} rotate {self.dim} values, but they "
                f"are rotated in pairs. Make it an even number from 2 to {dim}."
            )

    def forward(
        self, max_seq_len: int, offset: int = 0, *, device: torch.device | None = None
    ) -> torch.Tensor:
        """Float32 angles, [max_seq_len, 1, 1, dim].

        Args:
            max_seq_len: The length of the whole sequence, also under context parallelism.
            offset: The first position.
            device: Of the result; by default torch's.
        """
        # Not a buffer, which `.bfloat16()` would round and `to_empty()` would lose.
        exponents = torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim
        rates = 1 / self.rotary_base**exponents
        places = torch.arange(offset, offset + max_seq_len, dtype=torch.float32, device=device)
        angles = places[:, None] * rates
        return angles.repeat(1, 2)[:, None, None]
