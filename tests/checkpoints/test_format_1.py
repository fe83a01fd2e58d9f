"""A checkpoint of format 1, which every later release must load.

Never write the files in format_1/ again. Two tensor-parallel ranks saved it from `build()`. The
test knows its values by formula, not from a file.
"""

import json
import zlib
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file
from torch import nn

import layers
import parallel_state as ps
from tests.checkpoints.models import assert_same, layout
from tests.ranks import on_ranks

CHECKPOINT = Path(__file__).parent / "format_1"
SHAPES = {
    "embedding.weight": (11, 4),
    "mlp.layer_norm_weight": (4,),
    "mlp.layer_norm_bias": (4,),
    "mlp.fc1_weight": (12, 4),
    "mlp.fc1_bias": (12,),
    "mlp.fc2_weight": (4, 6),
    "mlp.fc2_bias": (4,),
    "mlp.fp8_meta.scaling_fwd.amax_history": (2, 6),
    "mlp.fp8_meta.scaling_fwd.scale": (6,),
    "mlp.fp8_meta.scaling_bwd.amax_history": (2, 4),
    "mlp.fp8_meta.scaling_bwd.scale": (4,),
    "router.weight": (2, 4),
}
VALUES = {
    name: torch.arange(1.0, 1 + np.prod(shape)).view(shape) + 100 * at
    for at, (name, shape) in enumerate(SHAPES.items())
}


def build():
    model = nn.Module()
    model.embedding = layers.VocabParallelEmbedding(11, 4, name="embedding")
    model.mlp = layers.LayerNormMLP(4, 6, activation="swiglu", set_parallel_mode=True, name="mlp")
    model.router = model.same_router = nn.Linear(4, 2, bias=False)
    groups = [{"params": [p for p in model.parameters() if p.dim() == dims]} for dims in (2, 1)]
    return model, torch.optim.AdamW(groups)


def check_loading():
    model, optimizer = build()
    assert layers.load_checkpoint(CHECKPOINT, model, optimizer) == {
        "step": 7,
        "data": [3, "époque"],
    }
    assert_same(
        layers.full_state_dict(model), VALUES | {"same_router.weight": VALUES["router.weight"]}
    )
    for parameter in model.parameters():
        moments = {"step": torch.tensor(7.0), "exp_avg": -parameter, "exp_avg_sq": parameter / 2}
        assert_same(optimizer.state[parameter], moments)
    settings = [
        (group["lr"], group["betas"], group["weight_decay"]) for group in optimizer.param_groups
    ]
    assert settings == [(0.25, (0.5, 0.75), 0.125), (0.25, (0.5, 0.75), 0.0)]
    assert_same(torch.rand(2), torch.rand(2, generator=torch.Generator().manual_seed(42)))
    drawn = ps.rng.normal_(torch.empty(3), name="x")
    ps.manual_seed(42)
    assert_same(drawn, ps.rng.normal_(torch.empty(3), name="x"))


def test_it_loads_in_one_process():
    check_loading()


@on_ranks(3)
def test_it_loads_on_three_ranks(rank):
    with layout(3, tp=3):
        check_loading()


def test_the_documented_format_is_enough_to_read_it_and_todays_saves(tmp_path):
    model, optimizer = build()
    layers.load_checkpoint(CHECKPOINT, model, optimizer)
    layers.save_checkpoint(tmp_path, model, optimizer)
    for path in (CHECKPOINT, tmp_path):
        manifest = json.loads((path / "manifest.json").read_text())
        assert (manifest["format"], manifest["version"]) == ("parallel-state checkpoint", 1)
        files = [path / manifest["folder"] / file["name"] for file in manifest["files"]]
        assert [zlib.crc32(file.read_bytes()) for file in files] == [
            file["crc32"] for file in manifest["files"]
        ]
        found = {}
        for name, tensor in manifest["tensors"]["model"].items():
            found[name] = torch.zeros(tensor["shape"])
            for file, offsets, sizes in tensor["boxes"]:
                box = tuple(
                    slice(offset, offset + size)
                    for offset, size in zip(offsets, sizes, strict=True)
                )
                found[name][box] = torch.tensor(load_file(files[file])[name])
        assert_same(found, VALUES)
