"""`verify` passes what is right, and names the place of each fault that is planted."""

import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fp8
import layers
import parallel_state as ps
from layers import mappings
from layers._checks.verify.step_record import with_tf32
from tests.checkpoints.models import Block, layout
from tests.cli.commands import TINY, run
from tests.ranks import on_ranks
from tests.vendors.compare import allow_tf32

TOKENS = torch.arange(36).view(9, 4) ** 2 % 11


class OwnMLP(nn.Module):
    """A framework's own tensor-parallel layer, on Megatron's collectives."""

    def __init__(self):
        super().__init__()
        ranks, rank = ps.get_tensor_model_parallel_world_size(), ps.get_tensor_model_parallel_rank()
        self.up = nn.Linear(8, 16 // ranks, bias=False)
        self.down = nn.Linear(16 // ranks, 8, bias=False)
        for dim, (name, linear) in enumerate(self.named_children()):
            shape = [(16, 8), (8, 16)][dim]
            offsets = [(16 // ranks * rank, 0), (0, 16 // ranks * rank)][dim]
            ps.rng.normal_(
                linear.weight,
                ps.ShardSpec.box(shape, offsets, linear.weight.shape),
                std=0.3,
                name=name,
            )
            linear.weight.tensor_model_parallel, linear.weight.partition_dim = True, dim
        self.enter = mappings.copy_to_tensor_model_parallel_region
        self.leave = mappings.reduce_from_tensor_model_parallel_region

    def forward(self, x):
        return self.leave(self.down(self.up(self.enter(x)).tanh()))


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = layers.VocabParallelEmbedding(11, 8, name="embedding")
        self.block = layers.TransformerLayer(8, 16, 2, set_parallel_mode=True, name="block")
        self.mlp = OwnMLP()
        self.norm = layers.LayerNorm(8, name="norm")

    def forward(self, tokens):
        return self.embedding.logits(self.norm(self.mlp(self.block(self.embedding(tokens)))))


def step(model, first_sample=None):
    """One step of plain data parallelism, as a framework might write it."""
    ranks, rank = ps.get_data_parallel_world_size(), ps.get_data_parallel_rank()
    tokens = TOKENS.chunk(ranks, 1)[rank]
    with ps.rng.batch(1, rank * tokens.shape[1] if first_sample is None else first_sample):
        loss = (
            layers.vocab_parallel_cross_entropy(model(tokens[:-1]), tokens[1:], vocab_size=11).sum()
            / 32
        )
    loss.backward()
    for tensor in (
        (loss.detach(), *(p.grad for p in model.parameters())) if dist.is_initialized() else ()
    ):
        # Also in one process, as frameworks do.
        dist.all_reduce(tensor, group=ps.get_data_parallel_group())
    return loss


def is_sharded():
    return ps.current().layout.world_size > 1


def planted(fault):
    """Builds `Own` with a fault that shows only on several ranks."""

    def build():
        model = Own()
        if is_sharded():
            fault(model)
        return model

    return build


def first_difference(build, run=step):
    with pytest.raises(ps.AgreementError) as caught:
        layers.verify(build, run)
    return re.search(
        r"first difference: +(.*)\n +where: +(.*)\n +how: +(.*)", str(caught.value)
    ).groups()


@on_ranks(4, timeout=400)
def test_planted_faults_in_a_frameworks_own_model_are_named(rank):
    def no_forward_sum(model):
        model.mlp.leave = lambda x: x

    def no_backward_sum(model):
        model.mlp.enter = lambda x: x

    def wrong_group(model):
        model.mlp.leave = lambda x: mappings.reduce_from_tensor_model_parallel_region(
            x, ps.get_data_parallel_group()
        )

    def one_rank_starts_elsewhere(model):
        model.norm.weight.data += 0.01 * (rank == 2)

    def unmarked_shard(model):
        model.mlp.up.weight.tensor_model_parallel = False

    def just_after_the_sum(model):
        model.norm.register_forward_hook(lambda _, __, output: output * 1.01)

    def averaged(model):
        model.block.layernorm_mlp.fc2_weight.register_hook(lambda grad: grad / 2)

    def nan_in_one_shard(model):
        model.mlp.up.weight.register_hook(lambda grad: grad * (torch.nan if rank == 3 else 1))

    def loss_not_summed(model):
        return step(model) / ps.get_data_parallel_world_size()

    with layout(4, tp=2):
        summary = layers.verify(Own, step)
        assert "matches" in summary and "21 gradients" in summary and "the loss" in summary, summary
        for fault, name, where, how in [
            (no_forward_sum, "the output of mlp", "ranks 0-3", "relative error"),
            (wrong_group, "the output of mlp", "ranks 0-3", "relative error"),
            (
                no_backward_sum,
                "the gradient of block.layernorm_mlp.fc2_(weight|bias)",
                "ranks 0-3",
                "relative error",
            ),
            (
                one_rank_starts_elsewhere,
                "the initial value of norm.weight",
                "rank 2 (it is right on ranks 0-1, 3)",
                "relative error",
            ),
            (
                unmarked_shard,
                "the initial value of mlp.up.weight",
                "ranks 0-3",
                "(8, 8), not (16, 8)",
            ),
            (just_after_the_sum, "the output of norm", "ranks 0-3", "error 0.01"),
            (averaged, "the gradient of block.layernorm_mlp.fc2_weight", "ranks 0-3", "0.5 times"),
            (
                nan_in_one_shard,
                "the gradient of mlp.up.weight",
                "ranks 1, 3 (it is right on ranks 0, 2)",
                "not finite",
            ),
        ]:
            found = first_difference(planted(fault))
            assert re.fullmatch(name, found[0]) and found[1] == where and how in found[2], (
                fault.__name__,
                found,
            )
        assert first_difference(Own, loss_not_summed)[:2] == ("the loss", "ranks 0-3")
        # Both data-parallel ranks claim the first samples, so they draw equal masks.
        assert first_difference(Own, lambda model: step(model, first_sample=0))[:2] == (
            "the input of block.self_attention.proj",
            "ranks 2-3 (it is right on ranks 0-1)",
        )


def gpt(**options):
    chunks = range(ps.current().layout.vpp or 1)
    return [
        layers.data_parallel(
            layers.GPT(11, 8, 4, 2, dropout=0.1, sequence_parallel=True, vp_stage=chunk, **options)
        )
        for chunk in chunks
    ]


def gpt_step(chunks):
    sizes, rank = ps.current().layout, ps.get_data_parallel_rank()
    tokens = TOKENS.chunk(sizes.dp, 1)[rank]
    inputs, targets = (
        layers.split_sequence(part).split(1, 1) for part in (tokens[:-1], tokens[1:])
    )
    pipeline = layers.Pipeline(
        chunks,
        lambda logits, target: (
            layers.vocab_parallel_cross_entropy(logits, target, vocab_size=11).sum() / 32
        ),
        microbatches=len(inputs),
        activation_shape=(8 // (sizes.cp * sizes.tp), 1, 8),
        deferred=True,
    )
    return pipeline.step(inputs, targets, step=1, first_sample=rank * len(inputs))


@pytest.mark.slow
@on_ranks(4, timeout=400)
def test_faults_planted_in_a_pipeline_are_named_with_their_stages_ranks(rank):
    def equal_masks_on_sequence_shards():
        chunks = gpt()
        for layer in (chunk.layers["1"] for chunk in chunks if "1" in chunk.layers):
            if ps.get_tensor_model_parallel_rank() == 1:  # it takes its tokens for the first ones
                layer._after_attention.sequence_parallel = False
        return chunks

    def without_the_last_sums(chunks):
        with mock.patch.object(layers.GradientSync, "finish"):
            return gpt_step(chunks)

    def without_a_layer():
        chunks = gpt()
        if is_sharded() and "2" in chunks[-1].layers:
            del chunks[-1].layers["2"].self_attention.proj._parameters["bias"]
            chunks[-1].layers["2"].self_attention.proj.bias = None
        return chunks

    with layout(4, tp=2, pp=2, vpp=2):
        summary = layers.verify(lambda: gpt(recompute=True), gpt_step)
        assert "matches" in summary and "not compared" not in summary
        found = first_difference(equal_masks_on_sequence_shards, gpt_step)
        assert found[:2] == (
            "the input of layers.1.layernorm_mlp",
            "rank 3 (it is right on rank 2)",
        )
        found = first_difference(gpt, without_the_last_sums)
        assert found[0].startswith("the gradient of final_norm.") and found[1] == "ranks 2-3"
        found = first_difference(without_a_layer, gpt_step)
        assert found[::2] == (
            "the initial value of layers.2.self_attention.proj.bias",
            "no rank holds it",
        )
    with layout(4, cp=2):
        summary = layers.verify(gpt, gpt_step)
        assert "matches" in summary and "not compared" not in summary


@on_ranks(3)
def test_padding_copied_heads_and_zero_gradients_raise_no_false_alarm(rank):
    def run(model):
        with ps.rng.batch(0, 0):
            model(TOKENS).backward()

    def attention(dtype):
        options = {
            "num_gqa_groups": 1,
            "qk_norm_type": "RMSNorm" if dtype == torch.float64 else None,
        }
        return layers.TransformerLayer(
            12, 12, 6, set_parallel_mode=True, params_dtype=dtype, **options
        )

    def attend(layer):  # with no rotary positions, the key bias has a gradient of zero
        with ps.rng.batch(0, 0):
            layer(
                torch.randn(8, 2, 12).to(next(layer.parameters()).dtype)
            ).square().sum().backward()

    with layout(2, [1, 2], tp=2) as context:
        if context is not None:
            assert "matches" in layers.verify(lambda: Block(dropout=0.1, interleaved=True), run)
            assert first_difference(planted(lambda model: model.norm.bias.data.add_(rank - 1)))[
                1
            ].startswith("rank 2 ")
    with layout(3, tp=3):
        ps.manual_seed(0)  # at these tiny sizes, a few seeds exceed bfloat16's tolerance
        assert "not compared" not in layers.verify(lambda: Block(dropout=0.1), run)
        for dtype, tolerance in (
            (torch.float64, "1e-09"),
            (torch.float32, "0.0001"),
            (torch.bfloat16, "0.05"),
        ):
            assert f"(tolerance {tolerance})" in layers.verify(
                lambda dtype=dtype: attention(dtype), attend
            )

        def too_large_for_one_rank():
            if rank == 1:
                raise MemoryError("no room")
            return Block()

        with pytest.raises(ps.ParallelStateError, match="MemoryError: no room.*rank 1"):
            layers.verify(too_large_for_one_rank, run)


class Experts(nn.ModuleList):
    def __init__(self):
        each = 4 // ps.get_expert_model_parallel_world_size()
        first = each * ps.get_expert_model_parallel_rank()
        super().__init__(layers.Linear(8, 8, expert_index=first + index) for index in range(each))

    def forward(self, x):
        return sum(expert(x) for expert in self)


@on_ranks(2)
def test_activations_of_another_convention_are_left_out_and_counted(rank):
    def batch_first(model):
        x = torch.randn(4, 6, 8).chunk(ps.get_data_parallel_world_size())[
            ps.get_data_parallel_rank()
        ]
        model(x).square().sum().backward()

    with layout(2, ep=2):
        summary = layers.verify(
            lambda: layers.data_parallel(layers.Linear(8, 8), fsdp=True), batch_first
        )
        assert "2 gradients" in summary and "not compared:  2 " in summary
        assert first_difference(lambda: layers.Linear(8, 8), batch_first)[0].startswith(
            "the gradient of "
        )
        summary = layers.verify(Experts, lambda model: model(torch.randn(6, 4, 8)).sum().backward())
        assert "8 gradients" in summary and "not compared:  9 " in summary


def test_it_leaves_the_random_state_as_it_was():
    def draw(between):
        ps.manual_seed(4)
        model = Block(dropout=0.5)
        model(TOKENS)
        between()
        return model(TOKENS).item(), layers.Linear(2, 2).weight.tolist(), torch.rand(2).tolist()

    assert draw(lambda: layers.verify(Own, step)) == draw(lambda: None)


def test_it_says_that_fp8_matches_only_statistically():
    def run(model):
        with fp8.autocast():
            model(torch.randn(16, 16)).sum().backward()

    assert "only statistically: this recipe picks" in layers.verify(
        lambda: layers.Linear(16, 16), run
    )


def test_a_check_that_could_not_fail_is_refused():
    model = Own()
    for arguments, options, message in [
        ((model, step), {}, "two functions"),
        ((lambda: model, step), {}, "compared with itself"),
        ((Own, lambda model: None), {}, "no gradient"),
        ((Own, lambda model: model(TOKENS)), {}, r"returned a tensor of shape \(9, 4, 11\)"),
        ((Own, step), {"tolerance": float("nan")}, "tolerance=nan"),
    ]:
        with pytest.raises(ps.ArgumentError, match=message):
            layers.verify(*arguments, **options)


@pytest.mark.slow
def test_the_command_checks_with_dropout_and_then_in_fp8():
    shown = run("verify", *TINY, "--tp", 2, "--dp", 2, "--fsdp", "--fp8", "delayed").stdout
    assert "dropout 0.1" in shown and shown.count("This layout matches") == 2, shown
    assert "(tolerance 0.0001)" in shown and "only statistically: the scales are the same" in shown


def test_the_command_fails_on_a_dropped_all_reduce():
    def drop():
        mock.patch(
            "layers._modules.embedding.reduce_from_tensor_model_parallel_region", lambda x, _: x
        ).start()

    shown = run("verify", *TINY, "--tp", 2, "--pp", 2, prepare=drop, status=1).stdout
    # The text is ASCII, so rank 0 holds every token's row and needs nothing from the sum.
    assert re.search(
        r"the output of embedding\n +where: +rank 1 \(it is right on rank 0\)", shown
    ), shown


@pytest.mark.parametrize("setting", ["none", "older", "newer"])
@on_ranks(1, backend=None)
def test_tf32_on_a_gpu_widens_the_tolerance_however_it_was_allowed(rank, setting):
    if setting == "older":
        torch.set_float32_matmul_precision("high")
    elif setting == "newer":
        allow_tf32()
    dtypes = with_tf32({torch.float32}, on_gpu=True)
    assert (torch.float16 in dtypes) == (setting != "none")
