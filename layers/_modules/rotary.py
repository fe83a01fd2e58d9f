"""Rotary position embeddings."""

from collections.abc import Mapping

import torch
from torch import nn

from parallel_state import ArgumentError
from parallel_state._validation import whole_number

from .rotary_scaling import scaling_of


class RotaryPositionEmbedding(nn.Module):
    """Rotary position embeddings (RoPE): the angles that attention takes as `rotary_pos_emb`.

    Example:
        angles = layers.RotaryPositionEmbedding(head_size)(sequence_length)
        y = layer(x, rotary_pos_emb=angles)

    Args:
        dim: The size of an attention head.
        rotary_percent: The fraction of each head that is rotated.
        rotary_base: Of `n` rotated values, pair `i` turns by `rotary_base ** (-2 * i / n)` from one
            position to the next.
        interleaved: A pair is two neighbours, and not values half a span apart. The layer must have
            `rotary_pos_interleaved` too.
        scaling: Lowers the frequencies, for a longer context. It is a Hugging Face configuration's
            `rope_parameters`, with a "rope_type" of "linear", "llama3" or "yarn".
        seq_len_interpolation_factor, pretrained_max_position_embeddings: Transformer Engine's
            linear scaling. Positions are divided by the factor, or by more if they would still
            exceed the pretrained length.
    """

    def __init__(
        self,
        dim: int,
        rotary_percent: float = 1.0,
        *,
        rotary_base: float = 10000.0,
        interleaved: bool = False,
        scaling: Mapping[str, object] | None = None,
        seq_len_interpolation_factor: float | None = None,
        pretrained_max_position_embeddings: int | None = None,
    ) -> None:
        super().__init__()
        self.dim = int(whole_number("dim", dim) * rotary_percent)
        self.rotary_base = rotary_base
        self.interleaved = interleaved
        self.seq_len_interpolation_factor = seq_len_interpolation_factor
        self.pretrained_max_position_embeddings = pretrained_max_position_embeddings
        if self.dim % 2 or not 0 < self.dim <= dim:
            raise ArgumentError(
                f"dim={dim} and rotary_percent={rotary_percent} rotate {self.dim} values, but they "
                f"are rotated in pairs. Make it an even number from 2 to {dim}."
            )
        self._scaling = scaling_of(scaling or {}, rotary_base, rotary_percent)
        is_unusable = self._scaling is not None or pretrained_max_position_embeddings is None
        if seq_len_interpolation_factor is not None and is_unusable:
            raise ArgumentError(
                f"seq_len_interpolation_factor={seq_len_interpolation_factor} needs "
                "pretrained_max_position_embeddings, without which Transformer Engine ignores it, "
                "and no scaling=. Pass both, or only scaling={'rope_type': 'linear', 'factor': "
                f"{seq_len_interpolation_factor}}}."
            )

    def forward(
        self, max_seq_len: int, offset: int = 0, *, device: torch.device | None = None
    ) -> torch.Tensor:
        """Compute the angles of consecutive positions.

        Args:
            max_seq_len: The length of the whole sequence, also under context parallelism.
            offset: The first position.
            device: Where to make the result; by default torch's default device.

        Returns:
            Float32 angles, [max_seq_len, 1, 1, rotated values]. If YaRN also lengthens the vectors,
                the third dimension has two entries: the angles, and that factor.
        """
        # Computed in each call: `.bfloat16()` would round a buffer, and `to_empty()` would lose it.
        exponents = torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim
        rates = 1 / self.rotary_base**exponents
        scaling = self._scaling
        if scaling is not None:
            rates = scaling.scaled(rates, self.rotary_base)
        places = torch.arange(offset, offset + max_seq_len, dtype=torch.float32, device=device)
        if self.seq_len_interpolation_factor and self.pretrained_max_position_embeddings:
            stretch = max_seq_len / self.pretrained_max_position_embeddings
            places = places * (1 / max(stretch, self.seq_len_interpolation_factor))
        angles = places[:, None] * rates
        angles = angles.repeat_interleave(2, 1) if self.interleaved else angles.repeat(1, 2)
        if scaling is None or scaling.magnitude == 1:
            return angles[:, None, None]
        return torch.stack([angles, torch.full_like(angles, scaling.magnitude)], 1)[:, None]
