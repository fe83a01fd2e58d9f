"""Folders of tiny models, and comparisons with what transformers makes of them."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import layers
from benchmarks.families import tiny_model
from tests.fp8_tests.common import assert_equal


def save_tiny(folder, family="llama", max_shard_size="1GB", **settings):
    tiny_model(family, **settings).save_pretrained(folder, max_shard_size=max_shard_size)
    return folder


def theirs(folder, **options):
    """Transformers' model, which must have found a place for every tensor."""
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, use_kernels=False, **options
    )
    assert not any(report.values()), report
    return model


def stored(folder):
    """The tensors of every file in the folder, whether an index lists it or not."""
    paths = folder.glob("*.safetensors")
    return {key: value.clone() for path in paths for key, value in load_file(path).items()}


def store(folder, tensors):
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def edit_config(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def assert_same_model(ours, expected):
    """The split model has the tensors of the whole one, and the buffers that no file holds."""
    state = expected.state_dict()
    whole = layers.full_state_dict(ours)
    assert_equal({name: whole[name] for name in state}, dict(state))
    for name, buffer in ours.named_buffers():
        if name not in state and buffer.numel():
            assert_equal(buffer, expected.get_buffer(name))


@torch.no_grad()
def halve(model):
    for parameter in model.parameters():
        parameter /= 2
    return model
