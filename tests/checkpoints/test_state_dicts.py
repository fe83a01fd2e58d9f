"""Torch's own state dicts and `torch.distributed.checkpoint`, on shards of ours."""

import copy
import io
import pickle
from contextlib import contextmanager, nullcontext
from multiprocessing.reduction import ForkingPickler

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)

import layers
import parallel_state as ps
from tests.checkpoints.models import Block, adam, assert_same, layout, train
from tests.ranks import on_ranks


def mixed(seed):
    """Padding, a copied KV head, gated pieces, a stack of experts and a declared shard."""
    ps.manual_seed(seed)
    model = Block()
    model.moe = layers.MoE(12, 4, num_experts=4, activation="swiglu", name="moe")
    model.own = nn.Linear(3, 12 // ps.get_tensor_model_parallel_world_size(), bias=False)
    layers.declare(
        model.own, "weight", split_dim=0, parts=2, global_name="own.weight", init=nn.init.normal_
    )
    return model


def whole_of(seed):
    with ps.use(ps.ParallelContext.offline(ps.Layout(1), 0)):
        return dict(mixed(seed).state_dict())


def stored_in(folder):
    """The whole tensors, as torch alone reads them."""
    file = folder.with_suffix(f".{dist.get_rank()}")
    dcp_to_torch_save(folder, file)
    return torch.load(file)


def reloaded(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def of_rank_0(state):
    box = [state]
    dist.broadcast_object_list(box)
    return box[0]


def assert_loads_back(model, folder, key=None):
    """DCP restores the weights once they are zeroed. The state dict may be nested under `key`."""
    expected = [parameter.detach().clone() for parameter in model.parameters()]
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    state = model.state_dict()
    dcp.load(state if key is None else {key: state}, checkpoint_id=folder)
    assert_same(list(model.parameters()), expected)


@contextmanager
def refused(message):
    with pytest.raises(dcp.CheckpointException, match=f"parallel_state._errors.*{message}"):
        yield


@on_ranks(4)
def test_dcp_saves_whole_tensors_and_loads_them_on_other_layouts(rank, tmp_path):
    expected = whole_of(0)
    layouts = [
        ({"tp": 2, "ep": 2}, False),
        ({"tp": 2, "ep": 2, "etp": 1}, True),
        ({"ep": 4}, False),
        ({}, True),
    ]
    for turn, (sizes, fsdp) in enumerate(layouts):
        with layout(4, **sizes):
            model = layers.data_parallel(mixed(turn), fsdp=fsdp)
            state = get_model_state_dict(model)
            if turn:
                dcp.load(state, checkpoint_id=tmp_path / str(turn - 1))
                set_model_state_dict(model, state)
            assert_same(layers.full_state_dict(model), expected)
            state = get_model_state_dict(model, options=StateDictOptions(cpu_offload=True))
            dcp.save(state, checkpoint_id=tmp_path / str(turn))
        assert_same(stored_in(tmp_path / str(turn)), expected)
        assert b"parallel_state" not in (tmp_path / str(turn) / ".metadata").read_bytes()


@pytest.mark.slow
@on_ranks(4)
def test_copies_of_a_state_dict_are_saved_right_too(rank, tmp_path):
    expected = whole_of(0)
    copies = [
        copy.deepcopy,
        lambda state: {name: tensor.double().clone().float() for name, tensor in state.items()},
        lambda state: {name: 0.5 * tensor + tensor / 2 for name, tensor in state.items()},
    ]
    with layout(4, tp=2):
        for fsdp in (False, True):
            model = layers.data_parallel(mixed(0), fsdp=True) if fsdp else mixed(0)
            folders = [tmp_path / f"{fsdp}{number}" for number in range(len(copies) + 2)]
            for make, folder in zip(copies, folders, strict=False):
                dcp.save(make(model.state_dict()), checkpoint_id=folder)
            dcp.async_save(model.state_dict(), checkpoint_id=folders[-2]).result()
            writer = dcp.FileSystemWriter(folders[-1])  # which copies in another way
            dcp.async_save(model.state_dict(), storage_writer=writer).result()
            for folder in folders:
                assert_same(stored_in(folder), expected)
            model.load_state_dict(reloaded(model.state_dict()))
            assert_same(layers.full_state_dict(model), expected)

        for_process = pickle.loads(ForkingPickler.dumps(mixed(0).state_dict()))
        dcp.save(for_process, checkpoint_id=tmp_path / "process")
        assert_same(stored_in(tmp_path / "process"), expected)

        with torch.device("meta"):
            model = Block()
        state = model.state_dict()
        dcp.load(state, checkpoint_id=tmp_path / "process")
        model.load_state_dict(state, assign=True)
        assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}
        assert_same(layers.full_state_dict(model), {name: expected[name] for name in state})
        assert rank % 2 == 0 or not model.embedding.weight[-1].any()  # padding


@pytest.mark.slow
@on_ranks(4)
def test_a_run_resumes_through_dcp_with_its_optimizer_on_another_layout(rank, tmp_path):
    def start(seed, fsdp=False):
        ps.manual_seed(seed)
        model = layers.data_parallel(Block(), fsdp=True) if fsdp else copy.deepcopy(Block())
        return model, adam(model)

    with ps.use(ps.ParallelContext.offline(ps.Layout(1), 0)):
        alone = start(0)
        train(*alone, range(4))
    with layout(4, tp=2):
        first = start(0)
        train(*first, range(2))
        dcp.save(dict(enumerate(get_state_dict(*first))), checkpoint_id=tmp_path / "named")
        dcp.save(first[1].state_dict(), checkpoint_id=tmp_path / "numbered")
        stored = stored_in(tmp_path / "numbered")["state"]["0"]["exp_avg"]
        assert stored.shape == (11, 12)

        second = start(1, fsdp=True)
        state = dict(enumerate(get_state_dict(*second)))
        dcp.load(state, checkpoint_id=tmp_path / "named")
        set_state_dict(*second, model_state_dict=state[0], optim_state_dict=state[1])
        with torch.no_grad():  # after which FSDP2 shows other parameters
            second[0](torch.zeros(8, 2, dtype=torch.long))
        dcp.save(second[1].state_dict(), checkpoint_id=tmp_path / "again")
        assert_same(stored_in(tmp_path / "again")["state"]["0"]["exp_avg"], stored)
    with layout(4):
        third = start(2)
        state = dict(enumerate(get_state_dict(*third)))
        dcp.load(state, checkpoint_id=tmp_path / "named")
        set_state_dict(*third, model_state_dict=state[0], optim_state_dict=state[1])
        train(*third, range(2, 4))
        torch.testing.assert_close(third[0].state_dict(), alone[0].state_dict(), atol=1e-4, rtol=0)


@on_ranks(2)
def test_stages_and_single_experts_are_right_under_their_own_keys_or_refused(rank, tmp_path):
    def stage(key, number):
        return nn.ModuleDict({key: layers.Linear(2, 2, name=str(number))})

    def expert(key):
        return nn.ModuleDict({key: layers.Linear(2, 2, expert_index=rank)})

    for sizes, make in (({"pp": 2}, lambda key: stage(key, rank)), ({"ep": 2}, expert)):
        with layout(2, **sizes):
            model, renumbered = make(str(rank)), make("0")
            dcp.save(model.state_dict(), checkpoint_id=tmp_path / "keys")
            assert_same(stored_in(tmp_path / "keys"), layers.full_state_dict(model))
            assert_loads_back(model, tmp_path / "keys")
            with refused("'0.(weight|bias)' means .* would keep only one"):
                dcp.save(renumbered.state_dict(), checkpoint_id=tmp_path / "equal")
            with refused("is the checkpoint's '1.(weight|bias)'"):
                dcp.load(renumbered.state_dict(), checkpoint_id=tmp_path / "keys")
            by_rank = {f"rank{rank}": renumbered.state_dict()}
            dcp.save(by_rank, checkpoint_id=tmp_path / "by_rank")
            assert_loads_back(renumbered, tmp_path / "by_rank", key=f"rank{rank}")
            with pytest.raises(ps.ArgumentError, match="fits only") if rank else nullcontext():
                renumbered.load_state_dict(of_rank_0(renumbered.state_dict()))

    with layout(2, pp=2):
        gpt = layers.GPT(11, 8, 2, 2)  # with a tied head
        dcp.save(gpt.state_dict(), checkpoint_id=tmp_path / "gpt")
        assert_loads_back(gpt, tmp_path / "gpt")
        assert_same(stored_in(tmp_path / "gpt"), layers.full_state_dict(gpt))
        with refused("would keep only one"):  # each stage numbers its parameters from 0
            dcp.save(stepped(gpt, adam(gpt)).state_dict(), checkpoint_id=tmp_path / "numbers")
    with layout(2, ep=2):
        saved, loaded = (layers.GroupedLinear(2, 3, 3, name=name) for name in "ab")
        dcp.save(saved.state_dict(), checkpoint_id=tmp_path / "grouped")
        dcp.load(loaded.state_dict(), checkpoint_id=tmp_path / "grouped")
        assert_same(list(loaded.parameters()), list(saved.parameters()))
    with layout(2), pytest.raises(dcp.CheckpointException, match="Size mismatch"):
        dcp.load(layers.GroupedLinear(2, 3, 3).state_dict(), checkpoint_id=tmp_path / "grouped")


def stepped(model, optimizer):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    return optimizer


@on_ranks(2)
def test_what_torch_would_get_wrong_of_shards_is_refused(rank, tmp_path):
    with layout(2, tp=2):
        model = Block()
        with pytest.raises(ps.ArgumentError, match=r"layers.full_state_dict\(\)"):
            get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
        with refused("keeps only one"):
            writer = dcp.HuggingFaceStorageWriter(str(tmp_path / "hf"), save_distributed=True)
            dcp.save(model.state_dict(), storage_writer=writer)
        tied = nn.Sequential(model.embedding, nn.Linear(12, 6))
        tied[1].weight = tied[0].weight
        with refused("1.weight is the same shard as 0.weight"):
            dcp.save(tied.state_dict(), checkpoint_id=tmp_path / "tied")
        factored = stepped(model, adam(model))
        factored.state[model.embedding.weight]["row_sums"] = torch.ones(6)
        of_masters = stepped(model, layers.WholeTensorOptimizer(model, torch.optim.AdamW))
        for optimizer in (factored, of_masters):
            with refused("would keep only one"):
                dcp.save(optimizer.state_dict(), checkpoint_id=tmp_path / "state")


@on_ranks(2)
def test_a_state_dict_is_stored_as_plain_tensors_and_loads_only_on_its_own_rank(rank, tmp_path):
    with layout(2, tp=2):
        model = mixed(0)
        optimizer = stepped(model, adam(model))
        state = model.state_dict()
        stored = reloaded(state)
        assert {type(tensor) for tensor in stored.values()} == {torch.Tensor}
        unmarked = safetensors.torch.load(safetensors.torch.save(state))  # as earlier releases'
        for own in (state, stored, unmarked):
            assert_same(dict(own), {name: tensor.data for name, tensor in model.named_parameters()})
            other = mixed(1)
            other.load_state_dict(own)
            assert_same(list(other.parameters()), list(model.parameters()))
        assert model.state_dict(keep_vars=True)["own.weight"] is model.own.weight

        fresh = adam(other)
        fresh.load_state_dict(optimizer.state_dict())
        states = stepped(other, fresh).state.values()
        assert {type(tensor) for one in states for tensor in one.values()} == {torch.Tensor}
        for target, source in ((other, model), (other.own, model.own), (fresh, optimizer)):
            firsts = of_rank_0(reloaded(source.state_dict()))
            with pytest.raises(ps.ArgumentError, match="the shard at") if rank else nullcontext():
                target.load_state_dict(firsts)
        adagrad = torch.optim.Adagrad(model.parameters())
        dcp.save(get_state_dict(model, adagrad)[1], checkpoint_id=tmp_path / "fresh")
        assert stored_in(tmp_path / "fresh")["state"]["own.weight"]["sum"].shape == (12, 3)
    with layout(2):
        assert {type(tensor) for tensor in mixed(0).state_dict().values()} == {torch.Tensor}


@pytest.mark.slow
@on_ranks(2)
def test_the_state_of_a_compiled_optimizer_is_saved_whole(rank, tmp_path):
    with layout(2, tp=2):
        model = layers.Linear(4, 4, bias=False, parallel_mode="column")
        optimizer = adam(model)
        model.weight.grad = torch.full_like(model.weight, 10 * rank)
        torch.compile(optimizer.step, backend="eager")()
        dcp.save(optimizer.state_dict(), checkpoint_id=tmp_path / "state")
    found = stored_in(tmp_path / "state")["state"]["0"]["exp_avg"]
    torch.testing.assert_close(found, torch.tensor([[0.0], [0], [1], [1]]).expand(4, 4))


@on_ranks(2)
def test_allow_gives_plain_state_dicts(rank, tmp_path):
    with layout(2, tp=2):
        model = Block()
        firsts = of_rank_0(model.state_dict())
        with ps.allow("state_dicts"):
            assert {type(tensor) for tensor in model.state_dict().values()} == {torch.Tensor}
            dcp.save({f"rank{rank}": model.state_dict()}, checkpoint_id=tmp_path)
            assert_loads_back(model, tmp_path, key=f"rank{rank}")
            model.load_state_dict(firsts)
            assert_same(model.state_dict(), firsts)
