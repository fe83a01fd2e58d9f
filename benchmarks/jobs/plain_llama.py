"""Llama 3 8B in plain torch, in the configuration of torchtitan's benchmarks of December 2024.

That is FSDP2 in bf16, two sequences of 8,192 tokens on each GPU, and selective recomputation that
keeps attention's result and every other matrix product. Memory depends on when each tensor is made
and freed, so the operations come in the order of Meta's reference model.
"""

import os
import sys
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import create_selective_checkpoint_contexts

WORDS, HIDDEN, INNER, LAYERS = 128_256, 4096, 14_336, 32
HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128
BATCH, LENGTH = 2, 8192


class Norm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(HIDDEN))

    def forward(self, x: Tensor) -> Tensor:
        return self._normalize(x.float()).to(x.dtype) * self.weight

    @staticmethod
    def _normalize(wide: Tensor) -> Tensor:
        return wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt()


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


def rotate(q: Tensor, k: Tensor, turns: Tensor) -> list[Tensor]:
    pairs = [torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) for x in (q, k)]
    turned = [torch.view_as_real(x * turns[:, None]).flatten(-2) for x in pairs]
    return [x.to(q.dtype) for x in turned]


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.inputs = nn.ModuleList(
            linear(HIDDEN, heads * HEAD_SIZE) for heads in (HEADS, KV_HEADS, KV_HEADS)
        )
        self.output = linear(HIDDEN, HIDDEN)

    def forward(self, x: Tensor, turns: Tensor) -> Tensor:
        q, k, v = (layer(x).unflatten(-1, (-1, HEAD_SIZE)) for layer in self.inputs)
        q, k = rotate(q, k, turns)
        copies = [y.repeat_interleave(HEADS // KV_HEADS, dim=2) for y in (k, v)]
        q, k, v = (y.transpose(1, 2) for y in (q, *copies))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.output(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention = Attention()
        self.gate, self.down = linear(HIDDEN, INNER), linear(INNER, HIDDEN)
        self.up = linear(HIDDEN, INNER)
        self.norms = nn.ModuleList([Norm(), Norm()])

    def forward(self, x: Tensor, turns: Tensor) -> Tensor:
        x = x + self.attention(self.norms[0](x), turns)
        return x + self._mlp(self.norms[1](x))

    def _mlp(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Llama(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(WORDS, HIDDEN)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm, self.head = Norm(), linear(HIDDEN, WORDS)
        self.register_buffer("turns", torch.ones(LENGTH, HEAD_SIZE // 2, dtype=torch.complex64))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, self.turns)
        x = self.norm(x)
        return self.head(x)


def selective_recomputation() -> Any:
    products = {False: count(), True: count()}  # by whether it is the recomputation

    def is_kept(context: Any, operator: object, *_args: object, **_kwargs: object) -> bool:
        if operator is torch.ops.aten.mm.default:
            return next(products[context.is_recompute]) % 2 == 0
        return operator is torch.ops.aten._scaled_dot_product_flash_attention.default

    return create_selective_checkpoint_contexts(is_kept)


def build(*, compiles: bool) -> nn.Module:
    with torch.device("meta"):
        model = Llama()
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    for number, block in enumerate(model.blocks):
        unit: Any = checkpoint_wrapper(
            block, context_fn=selective_recomputation, preserve_rng_state=False
        )
        unit = torch.compile(unit, fullgraph=True) if compiles else unit
        model.blocks[number] = unit
        fully_shard(unit, mp_policy=policy, reshard_after_forward=number < LAYERS - 1)
    fully_shard(model, mp_policy=policy, reshard_after_forward=True)
    return model.to_empty(device="cuda")


def main() -> None:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    model = build(compiles="--compile" in sys.argv)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    while True:
        tokens, targets = torch.randint(WORDS, (2, BATCH, LENGTH)).cuda()
        optimizer.zero_grad()
        logits = model(tokens)
        loss = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
        del logits
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


if __name__ == "__main__":
    main()
