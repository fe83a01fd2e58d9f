import pytest
import torch
from torch import nn

import fp8
import layers

DELAYED = fp8.DelayedScaling(amax_history_len=4)
RECIPES = {
    "delayed": DELAYED,
    "current": fp8.Float8CurrentScaling(),
    "block": fp8.Float8BlockScaling(),
    "mxfp8": fp8.MXFP8BlockScaling(),
}

both_modes = pytest.mark.parametrize("managed", [False, True], ids=["unmanaged", "managed"])


def draw(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def two_layers(**options):
    return nn.Sequential(
        layers.Linear(16, 32, name="0", **options),
        nn.Tanh(),
        layers.Linear(32, 16, name="2", **options),
    )


def train_once(model, x, recipe=DELAYED):
    with fp8.autocast(recipe=recipe):
        y = model(x)
    y.square().sum().backward()
    return y


def fp8_state(model):
    return {key: value for key, value in model.state_dict().items() if "fp8_meta" in key}


def history(layer, direction="fwd"):
    return layer.fp8_meta[f"scaling_{direction}"].amax_history


def scales_by_element(flat, rows, columns):
    """MXFP8's scales of a matrix whose rows are summed, read as cuBLAS documents them."""
    row, block = torch.arange(rows)[:, None], torch.arange(columns)[None] // 32
    tile = row // 128 * (columns // 128) + block // 4
    return flat.float()[tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4]


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
