"""Ordinary programs around DDP, FSDP2 and recomputation: each is right, or is told why not."""

import copy
import math
import zlib
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import fp8
import layers
import parallel_state as ps
from tests.ranks import on_ranks
from tests.training.common import (
    CLOSE,
    assert_as_alone,
    backward,
    gpt,
    mean_loss,
    microbatches,
    norm_of,
    own_batch,
    start,
    whole_gradients,
)


@on_ranks(2)
def test_a_model_changes_after_data_parallel(rank):
    def thawed():
        model = gpt()
        model.embedding.requires_grad_(False)
        wrapped = layers.data_parallel(model)
        backward(wrapped)
        model.zero_grad()
        model.embedding.requires_grad_(True)
        model.final_norm.requires_grad_(False)
        backward(wrapped)
        return norm_of(wrapped), whole_gradients(wrapped)

    def cast():
        wrapped = layers.data_parallel(gpt(params_dtype=torch.float32)).double()
        backward(wrapped)
        return norm_of(wrapped), whole_gradients(wrapped)

    def copied():
        model = gpt()
        first = layers.data_parallel(model)
        backward(first)
        wrapped = layers.data_parallel(copy.deepcopy(model))
        wrapped.zero_grad()
        backward(wrapped)
        return norm_of(wrapped), whole_gradients(wrapped)

    def frozen_for_one_of_two_passes():
        model = gpt()
        wrapped = layers.data_parallel(model)
        inputs, targets = own_batch(0)
        loss = mean_loss(wrapped(inputs), targets)
        model.final_norm.requires_grad_(False)
        loss = loss + mean_loss(wrapped(targets), inputs)
        model.final_norm.requires_grad_(True)
        loss.backward()
        return whole_gradients(wrapped)

    def frozen_after_a_pass_that_was_dropped(**options):
        model = gpt()
        wrapped = layers.data_parallel(model, **options)
        with torch.set_grad_enabled(not options):
            wrapped(own_batch(0)[0])
        model.final_norm.requires_grad_(False)
        for _ in range(2):
            backward(wrapped)
        return whole_gradients(wrapped)

    start()
    assert_as_alone(partial(frozen_after_a_pass_that_was_dropped, fsdp=True))
    assert_as_alone(frozen_after_a_pass_that_was_dropped)
    for program in (thawed, cast, copied, frozen_for_one_of_two_passes):
        assert_as_alone(program)


@on_ranks(2)
def test_one_rank_may_freeze_its_expert(rank):
    start(ep=2)
    model = nn.Sequential(layers.Linear(1, 1), layers.Linear(1, 1, expert_index=rank))
    wrapped = layers.data_parallel(model)
    nn.init.ones_(model[1].weight).requires_grad_(rank == 1)
    wrapped(torch.ones(1, 1)).sum().backward()
    assert model[0].weight.grad.item() == 2


@on_ranks(2)
def test_a_wholly_frozen_module_may_be_thawed(rank):
    def gradients(then):
        model = layers.data_parallel(gpt().requires_grad_(False))
        model(own_batch(0)[0])
        model = then(model.requires_grad_())
        backward(model)
        layers.Pipeline(model, mean_loss, microbatches=2).step(*microbatches(1, 2))
        return whole_gradients(model)

    def replaced(model):
        model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
        return model

    def wrapped_after_a_pass(model, **options):
        backward(model)
        model.zero_grad()
        return layers.data_parallel(model, **options)

    start()
    for then in (
        lambda model: model,
        replaced,
        layers.data_parallel,
        wrapped_after_a_pass,
        partial(wrapped_after_a_pass, fsdp=True),
    ):
        assert_as_alone(gradients, then)


@on_ranks(2)
def test_autograd_grad_is_not_scaled_for_ddp(rank):
    start()
    linear = layers.Linear(1, 1, bias=False)
    wrapped = layers.data_parallel(linear)
    (grad,) = torch.autograd.grad(linear(torch.ones(1, 1)).sum(), linear.weight)
    assert grad.item() == 1
    wrapped(torch.ones(1, 1)).sum().backward()
    assert linear.weight.grad.item() == 2


@on_ranks(2)
def test_an_optimiser_of_parameters_that_fsdp2_does_not_train_is_refused(rank):
    start()
    model = gpt()
    early = torch.optim.SGD(model.parameters(), 0.1)
    layers.data_parallel(model, fsdp=True)
    model(own_batch(0)[0])
    late = torch.optim.SGD([model.final_norm.weight], 0.1)
    backward(model)
    with pytest.raises(ps.StateError, match="before data_parallel"):
        early.step()
    with pytest.raises(ps.StateError, match="gathered copies that a forward pass left"):
        late.step()


@on_ranks(2)
def test_a_pipeline_on_a_model_that_nobody_wrapped_is_told(rank):
    for axis, sizes in [("dp", {}), ("cp", {"cp": 2})]:
        start(**sizes)
        model = gpt()
        pipeline = layers.Pipeline(model, mean_loss, microbatches=2)
        pipeline.step(*microbatches(0, 2))
        torch.optim.SGD(model.parameters(), 0.1).step()
        with pytest.raises(ps.AgreementError, match=f"differs along {axis}.*data_parallel"):
            pipeline.step(*microbatches(1, 2))


@on_ranks(2)
def test_wrappers_that_average_are_told(rank):
    context = start()
    model = fully_shard(gpt(), mesh=context.device_mesh("dp_cp"))
    backward(model)
    with pytest.warns(ps.LayoutWarning, match=r"fully_shard\(\) averages"):
        norm_of(model)

    model = nn.parallel.DistributedDataParallel(gpt())
    with pytest.warns(ps.LayoutWarning, match="DistributedDataParallel averages"):
        layers.Pipeline(model, mean_loss, microbatches=2).step(*microbatches(0, 2))


@on_ranks(2)
def test_rotary_angles_that_fsdp2_has_rounded_are_refused(rank):
    context = start()
    model = gpt(1, params_dtype=torch.float32)
    policy = MixedPrecisionPolicy(torch.bfloat16)
    for module in (model.layers["0"], model):
        fully_shard(module, mesh=context.device_mesh("dp_cp"), mp_policy=policy)
    with pytest.raises(ps.ArgumentError, match="rotary_pos_emb is torch.bfloat16"):
        model(own_batch(0)[0])


@on_ranks(2)
def test_shards_of_ranks_that_no_layout_knows_are_refused(rank, tmp_path):
    model = fully_shard(nn.Linear(4, 4), mesh=dist.init_device_mesh("cpu", (2,)))
    model(torch.ones(4)).sum().backward()
    for tool in (layers.full_state_dict, norm_of, partial(layers.save_checkpoint, tmp_path)):
        with pytest.raises(ps.NotInitializedError, match="weight is sharded over 2 ranks"):
            tool(model)


POLICIES = {
    "products": lambda op: f"{op}" in ("aten.mm.default", "aten.addmm.default"),
    "all": lambda op: True,
    **{f"half {n}": lambda op, n=n: zlib.crc32(f"{op}".encode()) >> n & 1 for n in range(3)},
}


@on_ranks(2)
@pytest.mark.parametrize(
    ("sizes", "options", "recipe"),
    [
        ({"tp": 2}, {}, None),
        ({"tp": 2}, {"sequence_parallel": True, "dropout": 0.2}, None),
        ({"cp": 2}, {"dropout": 0.2}, None),
        ({"tp": 2}, {"params_dtype": torch.float32}, fp8.Float8CurrentScaling()),
    ],
    ids=["tp", "sp", "cp", "fp8"],
)
def test_selective_recomputation_may_save_any_operation(rank, sizes, options, recipe):
    def gradients(saves):
        model = gpt(**options)

        def loss():
            inputs, targets = own_batch(0)
            with ps.rng.batch(step=1, first_sample=0), fp8.autocast(bool(recipe), recipe=recipe):
                return mean_loss(model(inputs), targets)

        def contexts():
            return create_selective_checkpoint_contexts(lambda _, op, *a, **k: bool(saves(op)))

        (checkpoint(loss, use_reentrant=False, context_fn=contexts) if saves else loss()).backward()
        return [parameter.grad for parameter in model.parameters()]

    start(**sizes)
    expected = gradients(None)
    for name, saves in POLICIES.items():
        torch.testing.assert_close(gradients(saves), expected, **CLOSE, msg=name)


def test_selective_recomputation_does_save_our_products():
    def products(saved):
        mlp = layers.LayerNormMLP(8, 16)
        contexts = partial(create_selective_checkpoint_contexts, saved)
        y = checkpoint(mlp, torch.ones(2, 8), use_reentrant=False, context_fn=contexts)
        with FlopCounterMode(display=False) as counter:
            y.sum().backward()
        return counter.get_total_flops() // (2 * 2 * 8 * 16)

    assert (products([]), products([torch.ops.aten.addmm.default])) == (6, 4)


class Tied(nn.Module):
    def __init__(self, by, **options):
        super().__init__()
        names = ["words", "words"] if by == "name" else ["embedding", "head"]
        options["params_dtype"] = torch.float64
        self.embedding = layers.VocabParallelEmbedding(12, 4, name=names[0], **options)
        self.head = layers.Linear(
            4, 12, bias=False, parallel_mode="column", name=names[1], **options
        )
        if by == "assignment":
            self.head.weight = self.embedding.weight


@on_ranks(2)
def test_a_tie_outlives_to_empty_and_a_load(rank, tmp_path):
    start(tp=2)
    saved = Tied("assignment")
    layers.save_checkpoint(tmp_path, saved)
    model = Tied("assignment", device="meta").to_empty(device="cpu")
    layers.load_checkpoint(tmp_path, model)
    assert model.head.weight is model.embedding.weight
    assert torch.equal(model.head.weight, saved.head.weight)


def test_one_name_for_two_tensors_of_a_stage_is_told():
    with pytest.warns(ps.LayoutWarning, match="same name or tie, 'words.weight'"):
        norm_of(Tied("name"))


def marked_shard(device=None):
    """A user's module, with a quarter of a matrix's rows."""
    module = nn.Linear(3, 2, bias=False, device=device)
    module.weight.tensor_model_parallel, module.weight.partition_dim = True, 0
    return module


@on_ranks(4)
def test_a_shard_that_has_lost_megatrons_marks_is_told(rank, tmp_path):
    start(tp=4)
    torch.manual_seed(rank)
    emptied = marked_shard("meta").to_empty(device="cpu")
    emptied.reset_parameters()
    for module in (emptied, copy.deepcopy(marked_shard())):
        module.weight.grad = torch.ones(2, 3)
        with pytest.raises(ps.AgreementError, match=r"weight differ along tp.*to_empty\(\)"):
            norm_of(module)
        with pytest.raises(ps.AgreementError, match="weight on .* taken for a replica"):
            layers.save_checkpoint(tmp_path, module)


@on_ranks(2)
def test_a_box_in_shard_specs_is_a_shard(rank):
    start(tp=2)
    module = nn.Linear(2, 2, bias=False)
    nn.init.constant_(module.weight, rank)
    module.shard_specs = {"weight": ps.ShardSpec.box((4, 2), (2 * rank, 0), (2, 2))}
    module.weight.grad = torch.ones(2, 2)
    assert norm_of(module).item() == pytest.approx(8**0.5)
    assert layers.full_state_dict(module)["weight"][:, 0].tolist() == [0, 0, 1, 1]


@on_ranks(2)
def test_a_throwaway_layer_on_one_rank(rank):
    def step(name):
        if rank == 0:
            layers.Linear(16, 16, name=name, device="meta")
        model = layers.Linear(16, 16, name=name)
        with fp8.autocast(name is not None, recipe=fp8.DelayedScaling()):
            model(torch.ones(16, 16)).sum().backward()
        return norm_of(model)

    start(tp=2)
    assert step("named") > 0
    with pytest.raises(ps.AgreementError, match="has no name=, so it is numbered as it is built"):
        step(None)


@on_ranks(2)
def test_the_padding_of_an_odd_vocabulary_stays_out_of_losses(rank):
    start(tp=2)
    embedding = layers.VocabParallelEmbedding(33, 4, params_dtype=torch.float64)
    tokens = torch.arange(30, 33)[:, None]
    logits = embedding.logits(embedding(tokens))
    whole = embedding.gather_logits(logits)
    assert whole.shape[-1] == 33 and (whole.softmax(-1) * whole.log_softmax(-1)).isfinite().all()

    found = layers.vocab_parallel_cross_entropy(logits, tokens, 0.1).sum()
    expected = F.cross_entropy(whole[:, 0], tokens[:, 0], reduction="sum", label_smoothing=0.1)
    masked = torch.zeros(2, 4)
    masked[0, -1] = -torch.inf  # in one row, it is no padding
    losses = layers.vocab_parallel_cross_entropy(
        masked.chunk(2, 1)[rank], torch.tensor([0, 0]), 0.1
    )
    assert losses[1].item() == pytest.approx(math.log(4))
    gradient = partial(torch.autograd.grad, inputs=embedding.weight, retain_graph=True)
    torch.testing.assert_close((found, gradient(found)), (expected, gradient(expected)), **CLOSE)


@on_ranks(4)
def test_one_ranks_shards_that_dcp_has_given_to_all_are_told(rank, tmp_path):
    start(tp=4)
    model = gpt()
    unmarked = {name: parameter.data for name, parameter in model.named_parameters()}
    dcp.save(unmarked, checkpoint_id=tmp_path)
    dcp.load(unmarked, checkpoint_id=tmp_path)
    backward(model)
    with pytest.raises(ps.AgreementError, match=r"have the same values.*load_checkpoint\(\)"):
        norm_of(model)
