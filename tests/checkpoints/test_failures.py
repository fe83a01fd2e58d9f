"""Whatever goes wrong, the last checkpoint and the model stay whole, and every rank hears why."""

import fcntl
import itertools
import json
import os
import re
import resource
import shutil
import signal
import stat
import sys
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist
from torch import nn

import layers
import parallel_state as ps
from layers._checkpoint.files.lock import LOCK_NAME, locked
from tests.checkpoints.models import Block, adam, assert_same, layout, snapshot, train
from tests.cluster.jobs import pose_as_rank
from tests.ranks import on_ranks


def trained(seed):
    ps.manual_seed(seed)
    model = Block()
    optimizer = adam(model)
    train(model, optimizer, [0])
    return model, optimizer


def listing(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


@on_ranks(1, backend=None, timeout=400)
def test_a_kill_at_any_file_operation_leaves_the_old_checkpoint_or_the_new(rank, tmp_path):
    models, loaded, seen = {"old": nn.Linear(2, 2), "new": nn.Linear(2, 2)}, nn.Linear(2, 2), []
    for fatal in itertools.count():
        layers.save_checkpoint(tmp_path, models["old"], extra="old")
        # The manifest, its folder and the lock: nothing is left of the save that was killed.
        assert len(list(tmp_path.iterdir())) == 3
        if (child := os.fork()) == 0:
            operations = itertools.count()

            def die(event, _, fatal=fatal, operations=operations):
                if (
                    event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")
                    and next(operations) == fatal
                ):
                    os.kill(os.getpid(), signal.SIGKILL)

            try:
                sys.addaudithook(die)
                layers.save_checkpoint(tmp_path, models["new"], extra="new")
            finally:
                os._exit(0)
        status = os.waitpid(child, 0)[1]
        seen.append(layers.load_checkpoint(tmp_path, loaded))
        assert_same(loaded.state_dict(), models[seen[-1]].state_dict())
        if status == 0:
            break
    assert seen.count("old") > 15 and seen.count("new") > 5 and seen == sorted(seen, reverse=True)


@on_ranks(2, backend=None)
def test_a_full_disk_on_one_rank_is_an_error_on_all_and_loses_nothing(rank, tmp_path, port):
    pose_as_rank(rank, 2, port)
    ps.init_distributed()  # on a store that is not a file
    with layout(2, tp=2):
        old, new = trained(0), trained(1)
        layers.save_checkpoint(tmp_path, *old, extra="old")
        before, limits = listing(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
        largest = max(file.stat().st_size for file in tmp_path.rglob("*.safetensors"))
        # In a file of tensors, then in the manifest.
        for victim, limit in ((1, 500), (0, largest + 1000)):
            dist.barrier()
            resource.setrlimit(
                resource.RLIMIT_FSIZE, (limit, limits[1]) if rank == victim else limits
            )
            with pytest.raises(
                ps.ParallelStateError, match="File too large.*earlier checkpoint there is whole"
            ) as caught:
                layers.save_checkpoint(tmp_path, *new, extra="new" * largest)
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            assert isinstance(caught.value, OSError) and ("rank 1" in str(caught.value)) == (
                victim == 1
            )
            dist.barrier()
            assert listing(tmp_path) == before
        assert layers.load_checkpoint(tmp_path, *new) == "old"
        assert_same(snapshot(new[0]), snapshot(old[0]))


@on_ranks(2)
def test_one_ranks_mistake_is_an_error_on_all(rank, tmp_path):
    with layout(2, tp=2):
        model, optimizer = trained(0)
        with pytest.raises(ps.ArgumentError, match="extra cannot be stored.*rank 1"):
            layers.save_checkpoint(tmp_path / "a", model, extra=[None, object()][rank])
        with pytest.raises(ps.ArgumentError, match="passed an optimizer, but not rank 0"):
            layers.save_checkpoint(tmp_path / "a", model, [None, optimizer][rank])
        with pytest.raises(OSError, match="Every rank must pass the same folder"):
            layers.save_checkpoint(tmp_path / "ab"[rank], model)
        for name in "ab":
            layers.save_checkpoint(tmp_path / name, model)
        with pytest.raises(
            ps.AgreementError, match=r"folder: \S+/a/\S+ on rank 0; \S+/b/\S+ on rank 1"
        ):
            layers.load_checkpoint(tmp_path / "ab"[rank], model)

        # Rank 0's own files are sound, and it must not load them either.
        (file,) = (tmp_path / "a").glob("*/model/00001-000.safetensors")
        dist.barrier()
        if rank == 0:
            file.write_bytes(file.read_bytes()[:-1])
        model, _ = trained(1)
        before = snapshot(model)
        with pytest.raises(ps.ArgumentError, match=re.escape(str(file))):
            layers.load_checkpoint(tmp_path / "a", model)
        assert_same(snapshot(model), before)

    with layout(2, pp=2):  # no stage can tell alone that a layer is left over
        layers.save_checkpoint(tmp_path / "deep", layers.GPT(11, 8, 3, 2))
        with pytest.raises(ps.ArgumentError, match=r"layers\.2\.\S+ is not in the model"):
            layers.load_checkpoint(tmp_path / "deep", layers.GPT(11, 8, 2, 2))


DAMAGE = {
    "missing": lambda file, _: file.unlink(),
    "cut short": lambda file, _: os.truncate(file, file.stat().st_size - 9),
    "empty": lambda file, _: os.truncate(file, 0),
    "last byte": lambda file, _: file.write_bytes(
        file.read_bytes()[:-1] + bytes([file.read_bytes()[-1] ^ 1])
    ),
    "pickle": lambda file, _: torch.save({}, file),
    "foreign": lambda file, other: (
        shutil.copy(other, file) if file.suffix != ".json" else file.write_text("{}")
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("pattern", ["manifest.json", "*/model/*", "*/optimizer/*", "*/ranks/*"])
def test_a_bad_file_is_named_before_anything_is_touched(tmp_path, pattern, damage):
    for seed in (0, 1):
        layers.save_checkpoint(tmp_path / str(seed), *trained(seed))
    file, other = (min((tmp_path / seed).glob(pattern)) for seed in "01")
    DAMAGE[damage](file, other)
    model, optimizer = trained(2)

    def state():
        moments = [
            tensor.clone() for state in optimizer.state.values() for tensor in state.values()
        ]
        return snapshot(model), moments, torch.get_rng_state()

    before = state()
    with pytest.raises(ps.ArgumentError, match=re.escape(str(file))):
        layers.load_checkpoint(tmp_path / "0", model, optimizer)
    assert_same(state(), before)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda fields: fields.update(version=2), "format version 2.*Upgrade"),
        (lambda fields: fields.update(folder=".."), "names a file that no save writes"),
        (
            lambda fields: fields["files"][0].update(name="model/../../x"),
            "names a file that no save writes",
        ),
        (lambda fields: fields["tensors"]["model"]["weight"].update(boxes=[]), "boxes of weight"),
        (
            lambda fields: fields["tensors"]["model"]["weight"].update(dtype="load"),
            "'load' is not a dtype",
        ),
        (lambda fields: fields.pop("random"), "damaged"),
    ],
)
def test_an_edited_manifest_is_refused(tmp_path, edit, message):
    layers.save_checkpoint(tmp_path, nn.Linear(2, 2))
    fields = json.loads((tmp_path / "manifest.json").read_text())
    edit(fields)
    (tmp_path / "manifest.json").write_text(json.dumps(fields))
    with pytest.raises(ps.ArgumentError, match=message):
        layers.load_checkpoint(tmp_path, nn.Linear(2, 2))


def test_a_save_removes_the_old_checkpoint_and_nothing_else(tmp_path):
    model = nn.Linear(2, 2)
    layers.save_checkpoint(tmp_path, model)
    (old,) = tmp_path.glob("tensors-*")
    (tmp_path / "tensors-mine").mkdir()
    mine = [
        tmp_path / "model.safetensors",
        tmp_path / "tensors-mine" / "x",
        old / "model" / "notes.safetensors",
    ]
    for file in mine:
        file.write_text("mine")
    assert layers.load_checkpoint(tmp_path, model) is None
    layers.save_checkpoint(tmp_path, model)
    assert all(file.read_text() == "mine" for file in mine)
    assert listing(old) == ["model", "model/notes.safetensors"]

    (tmp_path / "manifest.json").write_text('{"name": "my web app"}')
    with pytest.raises(ps.ArgumentError, match="a save would replace it"):
        layers.save_checkpoint(tmp_path, model)
    assert "my web app" in (tmp_path / "manifest.json").read_text()


@pytest.mark.parametrize("to_write", [True, False])
def test_the_lock_reaches_other_hosts_of_an_nfs_folder(tmp_path, monkeypatch, to_write):
    real_flock = fcntl.flock

    def nfs_flock(descriptor, operation):
        """As another host sees it."""
        access = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
        is_allowed = not operation & fcntl.LOCK_EX or access != os.O_RDONLY
        if stat.S_ISREG(os.fstat(descriptor).st_mode) and is_allowed:
            real_flock(descriptor, operation | fcntl.LOCK_NB)

    def is_free(operation):
        with open(tmp_path / LOCK_NAME, "r+") as file, suppress(BlockingIOError):
            nfs_flock(file.fileno(), operation)
            return True
        return False

    layers.save_checkpoint(tmp_path, nn.Linear(2, 2))
    monkeypatch.setattr(fcntl, "flock", nfs_flock)
    with locked(tmp_path, to_write=to_write):
        assert not is_free(fcntl.LOCK_EX)
        assert is_free(fcntl.LOCK_SH) != to_write
    assert is_free(fcntl.LOCK_EX)


def test_a_checkpoint_without_a_lock_file_loads_and_is_not_written_to(tmp_path):
    layers.save_checkpoint(tmp_path, nn.Linear(2, 2), extra="old")
    (tmp_path / LOCK_NAME).unlink()
    before = listing(tmp_path)
    assert layers.load_checkpoint(tmp_path, nn.Linear(2, 2)) == "old"
    assert listing(tmp_path) == before


def test_weights_load_without_the_optimizers_files(tmp_path):
    saved, loaded = trained(0), trained(1)[0]
    layers.save_checkpoint(tmp_path, *saved)
    shutil.rmtree(*tmp_path.glob("*/optimizer"))
    layers.load_checkpoint(tmp_path, loaded)
    assert_same(snapshot(loaded), snapshot(saved[0]))


def test_a_model_or_an_optimizer_that_does_not_fit_is_refused(tmp_path):
    def groups(model, decay):
        return [{"params": [model.weight]}, {"params": [model.bias], "weight_decay": decay}]

    model = nn.Linear(2, 3)
    layers.save_checkpoint(tmp_path / "full", model, torch.optim.AdamW(groups(model, 0.0)))
    layers.save_checkpoint(tmp_path / "frozen", model, torch.optim.AdamW([model.weight]))
    layers.save_checkpoint(tmp_path / "bare", model)
    for name, arguments, message in [
        ("full", [nn.Linear(3, 3)], r"weight has shape \(3, 2\), not \(3, 3\)"),
        ("full", [nn.Linear(2, 3, bias=False)], "bias is not in the model"),
        ("full", [nn.Sequential(model)], "0.weight is missing"),
        ("full", [nn.Linear(2, 3, device="meta")], "to_empty"),
        (
            "full",
            [model, torch.optim.SGD(groups(model, 0.0))],
            "is SGD, but the saved one is AdamW",
        ),
        ("full", [model, adam(model)], "weight and bias .* different weight_decay"),
        ("full", [model, adam(nn.Linear(2, 3))], "not in the model"),
        ("full", [model, {}], "optimizer is a dict"),
        ("full", [model.state_dict()], "Pass the module itself"),
        ("frozen", [model, adam(model)], "trains bias, but the saved one did not"),
        ("bare", [model, adam(model)], "saved without an optimizer"),
    ]:
        with pytest.raises(ps.ArgumentError, match=message):
            layers.load_checkpoint(tmp_path / name, *arguments)


def test_what_cannot_be_stored_is_refused_before_anything_is_written(tmp_path):
    model = nn.Linear(2, 2)
    odd = adam(model)
    odd.state[model.weight]["hook"] = print
    for arguments, extra, message in [
        ([tmp_path / "x", model], {"step": object()}, "extra cannot be stored"),
        ([tmp_path / "x", model], {"seen": torch.eye(2).to_sparse()}, "not dense"),
        ([tmp_path / "x", model, odd], None, "'hook' for weight .* only a pickle"),
        ([tmp_path / "x", nn.Linear(2, 2, device="meta")], None, "meta device"),
        ([None, model], None, "path=None"),
        (["scheme://bucket/run", model], None, "mounted file system"),
    ]:
        with pytest.raises(ps.ArgumentError, match=message):
            layers.save_checkpoint(*arguments, extra=extra)
    assert not listing(tmp_path)
