"""`verify` compares a converted model's activations, and names the place of a planted fault."""

import re
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8
import layers
import parallel_state as ps
from benchmarks.families import tiny_model
from layers._checks.verify.routing import RoutingReplay
from layers._convert import fused
from tests.checkpoints.models import layout
from tests.ranks import on_ranks
from tests.verify.test_scripts import verify as verify_script

BATCH = 4
PLAN = {
    **{f"blocks.*.attention.{name}": "colwise" for name in "qkv"},
    "blocks.*.attention.out": "rowwise",
    **{f"blocks.{layer}.mlp.0": "colwise" for layer in range(2)},
    **{f"blocks.{layer}.mlp.3": "rowwise" for layer in range(2)},
}


class Attention(nn.Module):
    def __init__(self, counts_heads):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(16, 16) for _ in range(4))
        self.head_shape = (2, -1) if counts_heads else (-1, 8)

    def forward(self, x):
        shape = *x.shape[:2], *self.head_shape
        q, k, v = (one(x).view(shape).transpose(1, 2) for one in (self.q, self.k, self.v))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(y.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, counts_heads):
        super().__init__()
        self.norm = nn.LayerNorm(16)
        self.attention = Attention(counts_heads)
        self.mlp = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Dropout(0.2), nn.Linear(32, 16))
        self.dropout = nn.Dropout(0.2)

    def forward(self, x):
        x = x + self.dropout(self.attention(self.norm(x)))
        return x + self.mlp(x)


class Positions(nn.Module):
    """It has a parameter and a child, so every stage holds it, and later ones give it NaN."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(16, 16))
        self.activation = nn.Tanh()

    def forward(self, x):
        return self.activation(x + self.table[: x.shape[1]])


class Plain(nn.Module):
    def __init__(self, counts_heads=False):
        super().__init__()
        self.embedding = nn.Embedding(131, 16)
        self.positions = Positions()
        self.blocks = nn.ModuleList(Block(counts_heads) for _ in range(2))
        self.head = nn.Linear(16, 131)

    def forward(self, tokens):
        x = self.positions(self.embedding(tokens))
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def is_sharded():
    return ps.current().layout.world_size > 1


def build(make, fault=None, sequence_parallel=False, fsdp=False):
    """The converted model. `fault` is planted only on several ranks."""
    model = make()
    plan = PLAN if isinstance(model, Plain) else None
    layers.parallelize(model, plan, sequence_parallel=sequence_parallel)
    if fault is not None and is_sharded():
        fault(model)
    return layers.data_parallel(model, fsdp=fsdp)


def run(model, length=12, recipe=None, left_padding=0):
    """One step, in two microbatches on a layout and in one otherwise."""
    tokens = torch.randint(2, 131, (BATCH, length), generator=torch.Generator().manual_seed(0))
    tokens[0, :left_padding] = 0
    own = tokens.chunk(ps.get_data_parallel_world_size())[ps.get_data_parallel_rank()]
    inputs = own.chunk(2 if is_sharded() else 1)

    def keywords(x):
        padding = {"attention_mask": x != 0} if left_padding else {}
        labels = x.masked_fill((x == 0) | (x.roll(1, 1) == 0), -100)
        return {"labels": labels, "num_items_in_batch": tokens.numel(), **padding}

    def loss_fn(output, x):
        if not is_plain:
            return output.loss
        return F.cross_entropy(output.mT, x.roll(-1, 1), reduction="sum") / tokens.numel()

    is_plain = any(isinstance(module, Plain) for module in model.modules())
    kwargs = None if is_plain else [keywords(x) for x in inputs]
    pipeline = layers.Pipeline(model, loss_fn, microbatches=len(inputs))
    with fp8.autocast(enabled=recipe is not None, recipe=recipe):
        return pipeline.step(inputs, inputs, kwargs=kwargs, step=1)


def compared_and_skipped(summary):
    compared = re.search(r"(\d+) inputs and outputs of modules", summary)
    skipped = re.search(r"not compared: +(\d+)", summary)
    return tuple(int(found[1]) if found else 0 for found in (compared, skipped))


def first_difference(build, run=run, **options):
    with pytest.raises(ps.AgreementError) as caught:
        layers.verify(build, run, **options)
    return re.search(r"first difference: +(.*)", str(caught.value))[1]


def scaled(path):
    """A fault that makes a module's first output a tenth too large."""

    def scale(_module, _args, output):
        return (output[0] * 1.1, *output[1:]) if isinstance(output, tuple) else output * 1.1

    return lambda model: model.get_submodule(path).register_forward_hook(scale)


def family(name, dtype=torch.float32, **overrides):
    return lambda: tiny_model(name, **{"num_hidden_layers": 2} | overrides).to(dtype)


@pytest.mark.slow
@on_ranks(4, fork=True)
def test_activations_are_compared_under_each_axis(rank):
    qwen3 = family("qwen3")  # its norms have the heads after the sequence
    gemma3 = family("gemma3_text", layer_types=None)  # and these before it
    with_dropout = family("phi3", attention_dropout=0.2, resid_pdrop=0.2)
    split = {"sequence_parallel": True}
    # Skipped are the row-parallel layers that reduce-scatter from the second microbatch on.
    for make, sizes, options, length, skipped in [
        (Plain, {"tp": 2}, {}, 11, 0),
        (Plain, {"tp": 2, "pp": 2}, split, 12, 4),
        (qwen3, {"tp": 4}, {}, 12, 0),
        (qwen3, {"tp": 4}, split, 9, 2),
        (qwen3, {"cp": 2, "pp": 2}, {}, 13, 0),
        (with_dropout, {"cp": 2}, {"fsdp": True}, 12, 0),
        (gemma3, {"tp": 2, "cp": 2}, split, 9, 2),
        (family("deepseek_v3"), {"cp": 2, "ep": 4}, {}, 13, 0),
        (family("mixtral"), {"tp": 2, "ep": 2}, split, 11, 2),
    ]:
        with layout(4, **sizes):
            summary = layers.verify(partial(build, make, **options), partial(run, length=length))
        counts = compared_and_skipped(summary)
        assert counts[0] >= 30 and counts[1] == skipped, (sizes, summary)


@pytest.mark.slow
@on_ranks(4, fork=True)
def test_a_fault_is_named_at_the_module_where_it_starts(rank):
    for make, sizes, path in [
        (Plain, {"tp": 2, "pp": 2}, "blocks.1.attention.q"),
        (family("qwen3"), {"tp": 2, "cp": 2}, "model.layers.1.self_attn.q_norm"),
        (family("qwen3"), {"cp": 2, "pp": 2}, "model.layers.1.mlp"),
        (family("qwen3"), {"tp": 2}, "lm_head"),
        (family("gpt_neox"), {"cp": 2}, "gpt_neox.layers.0.attention.query_key_value"),
        (family("deepseek_v3"), {"tp": 2, "ep": 2}, "model.layers.1.mlp.experts"),
    ]:
        with layout(4, **sizes):
            found = first_difference(
                partial(build, make, scaled(path), sequence_parallel=True),
                partial(run, length=12 if make is Plain else 11),
                optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.01),
                steps=2,  # what matches in the second says nothing of the first
            )
        assert found == f"the output of {path}"


@pytest.mark.slow
@on_ranks(2, fork=True)
def test_what_only_verify_can_see(rank):
    with layout(2, tp=2):
        halves_the_heads = partial(build, partial(Plain, counts_heads=True))
        run(halves_the_heads())  # no other check objects
        assert first_difference(halves_the_heads) == "the input of blocks.0.attention.out"

        # A fault of the fused MLP, which a hook on one of its layers would hide.
        right = fused.fused_mlp
        with mock.patch.object(fused, "fused_mlp", lambda *args: right(*args) * (1 + is_sharded())):
            found = first_difference(partial(build, family("llama")))
        assert found == "the output of model.layers.0.mlp"


@pytest.mark.slow
@on_ranks(2, fork=True)
def test_other_values_in_the_padding_are_no_fault(rank):
    eager = family("llama", attn_implementation="eager")  # a query that sees no key sees all
    with layout(2, cp=2):
        summary = layers.verify(partial(build, eager), partial(run, left_padding=3))
    assert compared_and_skipped(summary)[1] > 0, summary


@pytest.mark.slow
@on_ranks(2, fork=True)
def test_a_near_tie_in_a_models_own_router_is_followed(rank):
    def in_low_precision(name, recipe=None, fault=None, **overrides):
        def make():
            model = family(name, torch.float32 if recipe else torch.bfloat16, **overrides)()
            model.activation_checkpointing_enable()
            return model

        # With weights this large, current scaling leaves errors of 0.3 in a dense model too.
        step = partial(run, length=48, recipe=recipe)
        return layers.verify(partial(build, make, fault), step, tolerance=0.4 if recipe else None)

    def next_experts(model):
        model.model.layers[1].mlp.gate.register_forward_hook(
            lambda _, __, output: (*output[:2], (output[2] + 1) % 4)
        )

    def other_bias(model):
        model.model.layers[1].mlp.gate.e_score_correction_bias[0] += 0.5

    current = fp8.Float8CurrentScaling()
    groups = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2}
    with layout(2, tp=2, ep=2, etp=1):
        for name, recipe, overrides in [
            ("mixtral", current, {}),
            ("qwen3_moe", None, {}),
            ("deepseek_v3", None, groups),
            ("gpt_oss", current, {"layer_types": None}),
        ]:
            summary = in_low_precision(name, recipe, **overrides)
            assert "Rounding flipped the routing" in summary, (name, summary)
            with (
                mock.patch.object(RoutingReplay, "enter", return_value=None),
                pytest.raises(ps.AgreementError),
            ):
                in_low_precision(name, recipe, **overrides)
        for name, recipe, fault in [
            ("mixtral", current, next_experts),
            ("deepseek_v3", None, other_bias),
        ]:
            with pytest.raises(ps.AgreementError, match="output of model.layers.1.mlp.experts\n"):
                in_low_precision(name, recipe, fault)


SCRIPT = """
import sys, torch, layers, parallel_state as ps
from transformers import MixtralConfig, MixtralForCausalLM
ps.init_distributed("gloo")
ps.initialize_model_parallel(tensor_model_parallel_size=2)
config = MixtralConfig(
    vocab_size=131, hidden_size=64, intermediate_size=32, num_hidden_layers=2,
    num_attention_heads=4, num_key_value_heads=2, attention_dropout=0.1, initializer_range=0.1,
)
model = layers.parallelize(MixtralForCausalLM(config).bfloat16(), sequence_parallel=True)
model.activation_checkpointing_enable()
if "reversed" in sys.argv and ps.get_tensor_model_parallel_rank():
    gate = model.model.layers[1].mlp.gate
    gate.register_forward_hook(lambda _, __, output: (*output[:2], output[2].flip(1)))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
tokens = torch.randint(131, (4, 47))
for step in range(3):
    with ps.rng.batch(step, 0):
        model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.slow
def test_the_command_follows_a_near_tie_and_finds_a_routing_fault(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    shown = verify_script(tmp_path, "train.py")
    assert "matches one process" in shown and "Rounding flipped the routing" in shown, shown
    assert "does not match" in verify_script(tmp_path, "train.py", "reversed", status=1)
