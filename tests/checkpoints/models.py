"""Small models, and ways to run them, that the checkpoint tests share."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn

import layers
import parallel_state as ps


@contextlib.contextmanager
def layout(world_size, ranks=None, **sizes):
    """Every rank enters.

    Gives the context, which is current, on those that are in it, and None on the rest.
    """
    context = ps.create_context(
        ps.Layout(world_size, **sizes), ranks=ranks or list(range(world_size))
    )
    with ps.use(context):
        yield context
    dist.barrier()


class Block(nn.Module):
    """All that is awkward to shard: a vocabulary of 11, fused QKV with one KV head, a gated MLP."""

    def __init__(self, *, dropout=0.0, interleaved=False, **options):
        super().__init__()
        self.embedding = layers.VocabParallelEmbedding(11, 12, name="embedding", **options)
        self.layer = layers.TransformerLayer(
            12,
            12,
            6,
            num_gqa_groups=1,
            activation="swiglu",
            fuse_qkv_params=True,
            qkv_weight_interleaved=interleaved,
            hidden_dropout=dropout,
            attention_dropout=dropout,
            set_parallel_mode=True,
            name="layer",
            **options,
        )

    def forward(self, tokens):
        logits = self.embedding.logits(self.layer(self.embedding(tokens)))
        return layers.vocab_parallel_cross_entropy(logits, tokens.roll(-1, 0), vocab_size=11).mean()


def train(model, optimizer, steps):
    losses = []
    for step in steps:
        loss = model((torch.arange(16).view(8, 2) ** 2 + step) % 11)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def train_with_invariant_dropout(model, optimizer, steps):
    losses = []
    for step in steps:
        with ps.rng.batch(step, first_sample=0):
            losses += train(model, optimizer, [step])
    return losses


def adam(model, **settings):
    # A large epsilon, or Adam would turn the rounding error of a gradient that is truly zero into a
    # whole step.
    return torch.optim.AdamW(model.parameters(), **{"lr": 0.01, "eps": 1e-4, **settings})


def snapshot(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
