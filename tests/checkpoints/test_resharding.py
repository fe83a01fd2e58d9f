"""What one layout saves, another loads."""

import json
import warnings

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import fp8
import layers
import parallel_state as ps
from tests.checkpoints.models import Block, adam, assert_same, layout, train
from tests.ranks import on_ranks


@on_ranks(3)
def test_a_vocabulary_of_11_fused_qkv_and_swiglu_move_between_tp_1_2_and_3_with_their_moments(
    rank, tmp_path
):
    for interleaved in (False, True):
        ps.manual_seed(1)
        with ps.use(None):
            dense = Block(interleaved=interleaved, params_dtype=torch.float64)
            expected = train(dense, adam(dense), range(10))
        # Each layout takes two steps and hands on to the next. The first is on ranks that rank 0 is
        # not among.
        for turn, ranks in enumerate([[1, 2], [0], [0, 1], [0, 1, 2], [0, 2]]):
            with layout(len(ranks), ranks, tp=len(ranks)) as context:
                if context is None:
                    continue
                ps.manual_seed(1 + turn)
                model = Block(interleaved=interleaved, params_dtype=torch.float64)
                optimizer = adam(model, lr=0.5 if turn else 0.01)
                if turn:
                    assert layers.load_checkpoint(tmp_path, model, optimizer) == {"step": 2 * turn}
                losses = train(model, optimizer, range(2 * turn, 2 * turn + 2))
                assert losses == pytest.approx(expected[2 * turn : 2 * turn + 2], abs=1e-11)
                layers.save_checkpoint(tmp_path, model, optimizer, extra={"step": 2 * turn + 2})
                stored = json.loads((tmp_path / "manifest.json").read_text())["tensors"]
                assert stored["model"]["embedding.weight"]["shape"] == [11, 12]
                assert stored["optimizer"]["embedding.weight:exp_avg"]["shape"] == [11, 12]


def experts(context, recipe):
    each = 4 // context.layout.ep
    first = each * context.layout.index(context.rank, "ep")
    model = nn.ModuleList(
        layers.Linear(16, 16, expert_index=first + index) for index in range(each)
    )
    return model, range(first, first + each), fp8.Fp8Manager(model, recipe)


@on_ranks(4)
def test_four_experts_keep_their_own_weights_and_amaxes_from_ep_2_to_1_and_4(rank, tmp_path):
    recipe = fp8.DelayedScaling(amax_history_len=4)
    with layout(4, ep=2) as context:
        model, indices, manager = experts(context, recipe)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9)
        for index, expert in zip(indices, model, strict=True):
            nn.init.constant_(expert.weight, index + 1)
            with fp8.autocast(recipe=recipe):
                expert(torch.full((16, 16), 10.0 * (index + 1)))
            expert.weight.grad = torch.full((16, 16), -1.0 - index)
        manager.update()
        optimizer.step()
        layers.save_checkpoint(tmp_path, model, optimizer)
    for ep in (1, 4):
        with layout(4, ep=ep) as context:
            model, indices, manager = experts(context, recipe)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
            layers.load_checkpoint(tmp_path, model, optimizer)
            for index, expert in zip(indices, model, strict=True):
                forward = expert.fp8_meta["scaling_fwd"]
                assert forward.amax_history[-1].tolist() == [10 * (index + 1), index + 1, 0]
                assert forward.scale[0].item() == pytest.approx(448 / (10 * (index + 1)))
                assert expert.weight.unique().tolist() == [index + 1]
                assert optimizer.state[expert.weight]["momentum_buffer"].unique().tolist() == [
                    -1 - index
                ]
                assert expert.bias not in optimizer.state


@on_ranks(2)
def test_unreduced_amaxes_come_back_to_their_ranks_and_merge_to_the_largest_elsewhere(
    rank, tmp_path
):
    recipe = fp8.DelayedScaling(amax_history_len=4, reduce_amax=False)
    with layout(2, tp=2):
        saved, loaded = (layers.Linear(32, 16, parallel_mode="row") for _ in range(2))
        with fp8.autocast(recipe=recipe):
            saved(torch.full((16, 16), 2.0 + 5 * rank))
        layers.save_checkpoint(tmp_path, saved)
        layers.load_checkpoint(tmp_path, loaded)
        assert loaded.fp8_meta["scaling_fwd"].amax_history[-1, 0] == 2 + 5 * rank
        assert_same(loaded.state_dict(), saved.state_dict())
    whole = layers.Linear(32, 16)
    layers.load_checkpoint(tmp_path, whole)
    assert whole.fp8_meta["scaling_fwd"].amax_history[-1, 0] == 7
    assert whole.fp8_meta["scaling_fwd"].scale[0] == 64


@on_ranks(4)
def test_ranks_share_the_writing_and_store_each_element_once_as_torchs_own_reader_finds_it(
    rank, tmp_path
):
    from torch.distributed import checkpoint as dcp

    from layers._checkpoint.files import tensor_files

    tensor_files.FILE_BYTES = 700  # so that tensors are cut up, and each rank has several files
    ps.manual_seed(0)
    expected = {name: tensor.detach() for name, tensor in Block().named_parameters()}
    with layout(4, tp=2):
        layers.save_checkpoint(tmp_path, Block())
    (folder,) = tmp_path.glob("tensors-*/model")
    written = [[load_file(file) for file in folder.glob(f"{writer:05d}-*")] for writer in range(4)]
    sizes = [
        [sum(tensor.nbytes for tensor in file.values()) for file in theirs] for theirs in written
    ]
    total = sum(tensor.nbytes for tensor in expected.values())
    assert sum(map(sum, sizes)) == total
    assert max(map(sum, sizes)) < 0.4 * total and max(map(max, sizes)) <= 700

    found = {name: torch.empty_like(tensor) for name, tensor in expected.items()}
    dcp.load(found, storage_reader=dcp.HuggingFaceStorageReader(str(folder)))
    assert_same(found, expected)


def test_a_row_larger_than_a_file_is_cut_too(tmp_path, monkeypatch):
    monkeypatch.setattr("layers._checkpoint.files.tensor_files.FILE_BYTES", 6000)
    saved, loaded = nn.Linear(4000, 2), nn.Linear(4000, 2)
    layers.save_checkpoint(tmp_path, saved)
    layers.load_checkpoint(tmp_path, loaded)
    assert_same(loaded.state_dict(), saved.state_dict())
    assert max(file.stat().st_size for file in tmp_path.rglob("*.safetensors")) < 6500


@on_ranks(1)
def test_a_converter_saves_and_loads_under_megatrons_setters(rank, tmp_path):
    ps.initialize_model_parallel()
    ps.set_pipeline_model_parallel_world_size(2)
    ps.set_pipeline_model_parallel_rank(0)
    whole = layers.Linear(4, 4, parallel_mode="column", name="a")
    nn.init.uniform_(whole.weight)
    layers.save_checkpoint(tmp_path, whole)

    ps.set_tensor_model_parallel_world_size(2)
    ps.set_tensor_model_parallel_rank(1)
    shard = layers.Linear(4, 4, parallel_mode="column", name="a")
    layers.load_checkpoint(tmp_path, shard)
    assert_same(shard.weight, whole.weight[2:])


def test_an_offline_shard_loads_with_no_processes(tmp_path):
    whole = Block()
    layers.save_checkpoint(tmp_path, whole)
    ps.manual_seed(5)
    shard = Block(context=ps.ParallelContext.offline(ps.Layout(3, tp=3), 2))
    layers.load_checkpoint(tmp_path, shard)
    assert_same(shard.embedding.weight[:3], whole.embedding.weight[8:])
    assert_same(
        shard.layer.layernorm_mlp.fc1_weight,
        whole.layer.layernorm_mlp.fc1_weight[[8, 9, 10, 11, 20, 21, 22, 23]],
    )
    with pytest.raises(ps.NotInitializedError, match="offline"):
        layers.save_checkpoint(tmp_path, shard)


@on_ranks(2)
def test_fsdp_loads_into_its_shards_even_after_a_forward_pass_alone(rank, tmp_path):
    ps.manual_seed(0)
    whole, tokens = Block(), torch.arange(8).view(8, 1)
    # With no context each rank saves alone, and they take turns.
    layers.save_checkpoint(tmp_path, whole)
    dist.barrier()
    with layout(2):
        ps.manual_seed(1)
        model = layers.data_parallel(Block(), fsdp=True)
        with torch.no_grad():
            model(tokens)
        layers.load_checkpoint(tmp_path, model)
        model.reshard()
        assert_same(
            {name: p.full_tensor() for name, p in model.named_parameters()},
            dict(whole.named_parameters()),
        )


@on_ranks(2)
def test_what_a_checkpoint_cannot_tell_apart_is_said(rank, tmp_path):
    with layout(2, tp=2):
        unmarked = nn.Linear(2, 2)
        nn.init.constant_(unmarked.weight, 1 + rank / 100)
        with ps.allow("weights"), pytest.warns(UserWarning, match="holds only the first") as caught:
            layers.save_checkpoint(tmp_path, unmarked)
        said = " ".join(str(warning.message) for warning in caught)
        assert "such as weight on ranks 0-1" in said

        with pytest.raises(ps.AgreementError, match="weight on ranks 0-1.*taken for a replica"):
            layers.save_checkpoint(tmp_path, unmarked)

        nn.init.constant_(unmarked.weight, 1 + rank * 1e-6)  # as rounding may leave it
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            layers.save_checkpoint(tmp_path, nn.ParameterList([unmarked.weight]))

        nn.init.constant_(unmarked.weight, rank)
        unmarked.weight.tensor_model_parallel, unmarked.weight.partition_dim = True, 1
        layers.save_checkpoint(tmp_path, nn.ParameterList([unmarked.weight]))
    whole = nn.ParameterList([torch.empty(2, 4)])
    layers.load_checkpoint(tmp_path, whole)
    assert whole[0].tolist() == [[0, 0, 1, 1]] * 2
    with (
        layout(2, pp=2),
        pytest.raises(ps.ArgumentError, match="'0.weight' means different tensors on ranks 0-1"),
    ):
        layers.save_checkpoint(tmp_path, nn.Sequential(layers.Linear(2, 2)))
