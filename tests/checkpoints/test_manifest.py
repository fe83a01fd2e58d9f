"""What the manifest keeps, and what it lets a load refuse."""

import fcntl
import json
import random

import pytest
import torch
from torch import nn

import layers
import parallel_state as ps
from layers._checkpoint.files.lock import LOCK_NAME
from tests.checkpoints.models import Block, adam, assert_same, snapshot, train
from tests.ranks import on_ranks


def test_any_flipped_bit_is_refused_by_name_or_changes_nothing(tmp_path):
    model, loaded = Block(), Block()
    optimizer = adam(model)
    train(model, optimizer, range(1))
    layers.save_checkpoint(tmp_path, model, optimizer, extra={"step": 1})
    file = tmp_path / "manifest.json"
    text = file.read_bytes()
    before = snapshot(loaded)
    ends = [*range(8 * 60), *range(8 * (len(text) - 45), 8 * len(text))]  # version and checksum
    for bit in ends + random.Random(0).sample(range(8 * len(text)), 300):
        flipped = bytearray(text)
        flipped[bit // 8] ^= 1 << bit % 8
        try:
            if json.loads(flipped) == json.loads(text):  # such as 1E-08 for 1e-08
                continue
        except ValueError:
            pass
        file.write_bytes(flipped)
        with pytest.raises(ps.ArgumentError, match=r"manifest\.json"):
            layers.load_checkpoint(tmp_path, loaded, adam(loaded))
    assert_same(snapshot(loaded), before)


def test_a_manifest_that_is_laid_out_anew_still_loads(tmp_path):
    layers.save_checkpoint(tmp_path, nn.Linear(2, 2), extra="é")
    file = tmp_path / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()), indent=2, ensure_ascii=False), "utf8")
    assert layers.load_checkpoint(tmp_path, nn.Linear(2, 2)) == "é"


@pytest.mark.parametrize(
    "change",
    [{"num_attention_heads": 2}, {"qkv_weight_interleaved": False}, {"zero_centered_gamma": True}],
    ids=str,
)
def test_a_model_that_reads_the_same_shapes_otherwise_is_refused(tmp_path, change):
    def build(**options):
        options = {"num_attention_heads": 4, "fuse_qkv_params": True, **options}
        return layers.TransformerLayer(16, 32, **options)

    (argument,) = change
    layers.save_checkpoint(tmp_path, build())
    with pytest.raises(ps.ArgumentError, match=argument):
        layers.load_checkpoint(tmp_path, build(**change))
    with pytest.raises(ps.ArgumentError, match=argument):
        layers.reshard(build(), build(**change))


def test_a_schedulers_state_comes_back_as_it_was(tmp_path):
    model = nn.Linear(2, 2)
    schedulers = torch.optim.lr_scheduler
    for make in (
        lambda optimizer: schedulers.MultiStepLR(optimizer, [2, 2, 4]),
        lambda optimizer: schedulers.ReduceLROnPlateau(optimizer),
        lambda optimizer: schedulers.OneCycleLR(optimizer, 0.1, 10),
    ):
        state = make(adam(model)).state_dict()
        layers.save_checkpoint(tmp_path, model, extra={"scheduler": state})
        found = layers.load_checkpoint(tmp_path, model)["scheduler"]
        assert found == state
        assert list(map(type, found.values())) == list(map(type, state.values()))


@pytest.mark.slow
@on_ranks(2)
def test_a_lock_that_a_frozen_job_holds_is_an_error_on_all_within_the_timeout(rank, tmp_path):
    ps.initialize_model_parallel(distributed_timeout_minutes=4 / 60)
    model = layers.Linear(2, 2)
    layers.save_checkpoint(tmp_path, model)
    with open(tmp_path / LOCK_NAME) as lock:
        if rank == 0:
            fcntl.flock(lock, fcntl.LOCK_EX)
        for call in (layers.save_checkpoint, layers.load_checkpoint):
            with pytest.raises(ps.ParallelStateError, match=r"held the lock on .* for 2 s"):
                call(tmp_path, model)


def test_the_error_for_a_damaged_file_says_what_to_do(tmp_path):
    layers.save_checkpoint(tmp_path, nn.Linear(2, 2))
    (file,) = tmp_path.glob("*/model/*")
    file.unlink()
    with pytest.raises(ps.ArgumentError, match=r"is missing\. Restore that file from a copy"):
        layers.load_checkpoint(tmp_path, nn.Linear(2, 2))
