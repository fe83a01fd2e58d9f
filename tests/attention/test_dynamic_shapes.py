"""Arguments that first come after the compiler has made the input's sizes dynamic."""

import pytest
import torch

import layers
from tests.layer_tests.cases import draw

LENGTH, BATCH, HIDDEN, HEADS = 8, 3, 32, 4
ARGUMENTS = {
    "positions": lambda: {
        "rotary_pos_emb": layers.RotaryPositionEmbedding(HIDDEN // HEADS)(LENGTH * BATCH),
        "position_ids": torch.arange(LENGTH * BATCH).view(LENGTH, BATCH),
    },
    "mask": lambda: {"attention_mask": draw(BATCH, HEADS, LENGTH, LENGTH) > 1},
    "mask of keys": lambda: {"attention_mask": draw(BATCH, LENGTH) > 1},
    "bias": lambda: {
        "core_attention_bias_type": "post_scale_bias",
        "core_attention_bias": draw(BATCH, HEADS, LENGTH, LENGTH),
    },
    "slopes": lambda: {"core_attention_bias_type": "alibi", "alibi_slopes": draw(BATCH, HEADS)},
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ARGUMENTS)
def test_an_argument_of_fixed_shape_fits_an_input_of_dynamic_shape(kind):
    layer = layers.MultiheadAttention(
        HIDDEN, HEADS, attention_dropout=0, attn_mask_type="no_mask", params_dtype=torch.float64
    )
    x, arguments = draw(LENGTH, BATCH, HIDDEN), ARGUMENTS[kind]()
    torch._dynamo.maybe_mark_dynamic(x, (0, 1))
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x, **arguments), layer(x, **arguments))
