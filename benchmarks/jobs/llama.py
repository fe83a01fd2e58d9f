"""Llama 3 from this library's layers, on random tokens: FSDP2 in bf16, and sequence parallelism."""

import argparse
from typing import Any

import torch
from torch import Tensor, nn

import fp8
import layers
import parallel_state as ps

WORDS, KV_HEADS, HEAD_SIZE, LENGTH = 128_256, 8, 128, 8192
SIZES = {"8B": (32, 4096, 14_336), "70B": (80, 8192, 28_672)}  # layers, hidden and inner size


class Chunk(nn.Module):
    """Stage number `stage` of `stages`."""

    def __init__(self, size: str, stage: int, stages: int, overlap: bool) -> None:
        super().__init__()
        depth, hidden, inner = SIZES[size]
        shared: dict[str, Any] = {
            "device": "cuda",
            "params_dtype": torch.bfloat16,
            "sequence_parallel": True,
            "tp_comm_overlap": overlap,
        }
        llama: dict[str, Any] = {"normalization": "RMSNorm", "bias": False, **shared}
        self.embedding: nn.Module | None = None
        self.head: nn.Module | None = None
        if stage == 0:
            self.embedding = layers.VocabParallelEmbedding(WORDS, hidden, name="words", **shared)
        self.blocks = nn.ModuleList(
            layers.TransformerLayer(
                *(hidden, inner, hidden // HEAD_SIZE),
                num_gqa_groups=KV_HEADS,
                activation="swiglu",
                hidden_dropout=0.0,
                attention_dropout=0.0,
                fuse_qkv_params=True,
                set_parallel_mode=True,
                name=f"blocks.{number}",
                **llama,
            )
            for number in range(depth * stage // stages, depth * (stage + 1) // stages)
        )
        self.rotary = layers.RotaryPositionEmbedding(HEAD_SIZE)
        if stage == stages - 1:
            self.head = layers.LayerNormLinear(
                hidden, WORDS, parallel_mode="column", name="head", **llama
            )

    def forward(self, x: Tensor) -> Tensor:
        if self.embedding is not None:
            x = self.embedding(x)
        angles = self.rotary(LENGTH, device=x.device)
        for block in self.blocks:
            x = block(x, rotary_pos_emb=angles)
        return x if self.head is None else self.head(x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SIZES)
    for name in ("tp", "pp", "vpp", "cp", "microbatches"):
        parser.add_argument(f"--{name}", type=int, default=1)
    parser.add_argument("--fp8", action="store_true", help="with current scaling")
    parser.add_argument("--tp-comm-overlap", action="store_true")
    parser.add_argument("--schedule", default="1f1b")
    args = parser.parse_args()
    launch = ps.init_distributed()
    vpp = args.vpp if args.vpp > 1 else None
    ps.initialize_model_parallel(args.tp, args.pp, vpp, context_parallel_size=args.cp)
    ps.manual_seed(0)

    stages = args.pp * args.vpp
    own = range(ps.get_pipeline_model_parallel_rank(), stages, args.pp)
    chunks = [Chunk(args.size, stage, stages, args.tp_comm_overlap) for stage in own]
    model = [layers.data_parallel(chunk, param_dtype=torch.bfloat16) for chunk in chunks]
    optimizer = torch.optim.AdamW([p for chunk in model for p in chunk.parameters()], fused=True)
    tokens_in_step = ps.get_data_parallel_world_size() * args.microbatches * LENGTH

    def loss_of(logits: Tensor, target: Tensor) -> Tensor:
        losses = layers.vocab_parallel_cross_entropy(logits, target, vocab_size=WORDS)
        return losses.sum() / tokens_in_step

    shape = LENGTH // (args.tp * args.cp), 1, SIZES[args.size][1]
    pipeline = layers.Pipeline(
        model,
        loss_of,
        microbatches=args.microbatches,
        schedule=args.schedule,
        activation_shape=shape,
        deferred=True,
    )
    data = torch.Generator().manual_seed(ps.get_data_parallel_rank())
    for step in range(1000):
        shape = args.microbatches, LENGTH // args.cp, 1
        tokens = list(torch.randint(WORDS, shape, generator=data).to(launch.device))
        with fp8.autocast(args.fp8, recipe=fp8.Float8CurrentScaling()):
            pipeline.step(tokens, tokens, step=step)
        layers.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main()
