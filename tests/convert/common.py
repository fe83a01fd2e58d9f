"""Comparing a converted model with the unconverted one."""

import copy
from collections import Counter

import torch
import torch.nn.functional as F
from torch import nn

import layers
import parallel_state as ps
from layers._index import ModelIndex
from parallel_state._sharding import localize
from tests.training.common import place_in


def gradients_of(model):
    named = model.named_parameters(remove_duplicate=False)
    return {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in named}


def assert_gradients(model, expected, tolerance=1e-4):
    """This rank's piece of each gradient is that of `expected`, the whole ones by name."""
    floor = 1e-2 * max(whole.abs().max() for whole in expected.values())
    entries = ModelIndex(model).parameters
    assert entries
    for entry in entries:
        grad = entry.tensor.grad
        held, spec = localize(torch.zeros_like(entry.tensor) if grad is None else grad, entry.spec)
        whole = expected[entry.path]
        for piece in spec.pieces:
            error = (held[piece.in_local].to(whole) - whole[piece.in_whole]).abs().max()
            assert error <= tolerance * max(whole.abs().max(), floor), f"{entry.path}: {error}"


def text(length=16, samples=8, seed=0):
    return torch.randint(2, 128, (samples, length), generator=torch.Generator().manual_seed(seed))


def language_step(model, ids, step=None, **inputs):
    """A step on this replica's share of the batch, in two microbatches. Returns the loss."""
    replica, replicas = place_in("dp")
    own = slice(2 * replica, 2 * replica + 2)
    parts = {name: x.chunk(2 * replicas)[own] for name, x in {"labels": ids, **inputs}.items()}
    count = {"num_items_in_batch": ids[:, 1:].numel()}
    kwargs = [{name: x[number] for name, x in parts.items()} | count for number in range(2)]
    pipeline = layers.Pipeline(model, lambda output, _: output.loss, microbatches=2)
    return pipeline.step(parts["labels"], [None] * 2, kwargs=kwargs, step=step)


def assert_trains_alike(model, *, length=16, prepare=None, wrap=None, inputs=None, **options):
    """Convert a language model, and compare two steps with those of a copy that stays as it is."""
    reference = copy.deepcopy(model)
    layers.parallelize(model, **options)
    if prepare is not None:
        model = prepare(model) or model
    wrapped = layers.data_parallel(model, **wrap or {})
    for step in range(2):  # the second takes other paths
        ids = text(length + step * (inputs is None), seed=step)
        expected = reference(ids, labels=ids, use_cache=False, **inputs or {}).loss
        expected.backward()
        loss = language_step(wrapped, ids, **inputs or {})
        torch.testing.assert_close(loss.float(), expected.detach())
        assert_gradients(wrapped, gradients_of(reference))
        wrapped.zero_grad()
        reference.zero_grad()
    return model


def collectives_of(function):
    """How often `function` calls each kind of collective."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    kinds = ("allreduce", "allgather", "reduce_scatter", "alltoall")
    names = [event.name for event in profile.events() if event.name.startswith("c10d::")]
    return Counter(next(kind for kind in kinds if kind in name) for name in names)


class Attention(nn.Module):
    def __init__(self, hidden, kv_heads):
        super().__init__()
        self.head_dim = hidden // 4
        self.q_proj = nn.Linear(hidden, hidden)
        self.k_proj = nn.Linear(hidden, kv_heads * self.head_dim)
        self.v_proj = nn.Linear(hidden, kv_heads * self.head_dim)
        self.o_proj = nn.Linear(hidden, hidden)

    def forward(self, x):
        shape = *x.shape[:2], -1, self.head_dim
        q, k, v = (
            f(x).view(shape).transpose(1, 2) for f in (self.q_proj, self.k_proj, self.v_proj)
        )
        y = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.o_proj(y.transpose(1, 2).flatten(2))


class GatedMlp(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.w2 = nn.Linear(2 * hidden, hidden)
        self.w3 = nn.Linear(hidden, 2 * hidden)
        self.w1 = nn.Linear(hidden, 2 * hidden)

    def forward(self, x):
        return self.w2(nn.functional.silu(self.w1(x)) * self.w3(x))


class Layer(nn.Module):
    def __init__(self, hidden, kv_heads, mlp, dropout):
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(hidden, eps=1e-5), nn.LayerNorm(hidden)
        self.attention = Attention(hidden, kv_heads)
        self.mlp = mlp(hidden)
        self.scale = nn.Parameter(torch.rand(hidden))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        x = x + self.dropout(self.attention(self.norm1(x)))
        return x + self.scale * self.mlp(self.norm2(x))


class PlainModel(nn.Module):
    """A language model in plain torch, with an odd vocabulary and a tied head."""

    def __init__(self, mlp=GatedMlp, hidden=16, kv_heads=1, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(131, hidden, padding_idx=70)
        self.positions = nn.Parameter(torch.randn(32, hidden))
        self.blocks = nn.ModuleList(Layer(hidden, kv_heads, mlp, dropout) for _ in range(2))
        self.norm = nn.LayerNorm(hidden)
        self.head = nn.Linear(hidden, 131, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        x = self.embedding(ids) + self.positions[: ids.shape[1]]
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


ATTENTION_PLAN = {
    "embedding": "embedding_rowwise",
    "head": "colwise_gather_output",
    **{f"blocks.*.attention.{name}_proj": "colwise" for name in "qkv"},
    "blocks.*.attention.o_proj": "rowwise",
}
PLAN = ATTENTION_PLAN | {
    "blocks.*.mlp.w1": "colwise",
    "blocks.*.mlp.w3": "colwise",
    "blocks.*.mlp.w2": "rowwise",
}


def plain_loss(logits, targets):
    return nn.functional.cross_entropy(logits.mT, targets, reduction="sum") / 100


def plain_step(model, ids, step=None):
    replica, replicas = place_in("dp")
    own = ids.chunk(replicas)[replica].chunk(2)
    return layers.Pipeline(model, plain_loss, microbatches=2).step(own, own, step=step)


def assert_plain_trains_alike(model, plan, *, device="cpu", wrap=None, prepare=None, **options):
    reference = copy.deepcopy(model)
    layers.parallelize(model.to(device), plan, **options)
    if prepare is not None:
        prepare(model)
    wrapped = layers.data_parallel(model, **wrap or {})
    for length in (8, 8, 7):  # the first pass takes other paths, and the last needs padding
        ids = text(length, seed=length)
        expected = plain_loss(reference(ids), ids)
        expected.backward()
        loss = plain_step(wrapped, ids.to(device))
        torch.testing.assert_close(loss.to(expected), expected.detach(), msg=str(ps.current()))
        assert_gradients(wrapped, gradients_of(reference))
        wrapped.zero_grad()
        reference.zero_grad()


MLP_PLAN = ATTENTION_PLAN | {"blocks.*.mlp.up": "colwise", "blocks.*.mlp.down": "rowwise"}


class Mlp(nn.Module):
    """`body(self, x)` is its forward pass."""

    def __init__(self, body, hidden, parts=1):
        super().__init__()
        self.body = body
        self.up = nn.Linear(hidden, parts * 2 * hidden)
        self.down = nn.Linear(2 * hidden, hidden)
        self.side = nn.Parameter(torch.rand(hidden))
        self.slope = nn.Parameter(torch.tensor(0.3))
        self.dropout = nn.Dropout(0.0)

    def forward(self, x):
        return self.body(self, x)


def plain(mlp, x):
    return mlp.down(mlp.dropout(F.gelu(mlp.up(x))))


def gated(mlp, x):
    gate, value = mlp.up(x).chunk(2, -1)
    return mlp.down(gate.tanh() * value)


def with_slope(mlp, x):
    return mlp.down(F.gelu(mlp.up(x) * mlp.slope.exp()))


def sequential():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4))
