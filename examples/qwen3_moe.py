"""A Qwen3-style mixture of experts on packed documents, in bf16 and FP8, with Muon.

torchrun --standalone --nproc-per-node 8 -m examples.qwen3_moe saves --tp 2 --cp 2 --pp 2
torchrun --standalone --nproc-per-node 2 -m examples.qwen3_moe saves --steps 20  # goes on, at DP 2
"""

import argparse
import random
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn

import fp8
import layers
import parallel_state as ps

VOCAB, HIDDEN, HEAD_SIZE, LAYERS = 256, 64, 16, 2
LENGTH, PACKS = 128, 4  # tokens in a pack of documents, and packs in a step
DOCUMENTS = [line.encode() for line in topics["specialnames"].splitlines() if line.strip()]


def block(name: str) -> layers.TransformerLayer:
    mixture = layers.MoE(
        HIDDEN, 32, num_experts=4, aux_loss_coeff=0.01, sequence_parallel=True, name=f"{name}.mlp"
    )
    return layers.TransformerLayer(
        HIDDEN,
        ffn_hidden_size=32,
        num_attention_heads=HIDDEN // HEAD_SIZE,
        num_gqa_groups=2,
        normalization="RMSNorm",
        qk_norm_type="RMSNorm",
        qk_norm_before_rope=True,
        bias=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        mlp=mixture,
        set_parallel_mode=True,
        sequence_parallel=True,
        name=name,
    )


class Qwen3Moe(nn.Module):
    """This pipeline stage's part of the model."""

    def __init__(self) -> None:
        super().__init__()
        stages = ps.get_pipeline_model_parallel_world_size()
        held = torch.arange(LAYERS).tensor_split(stages)[ps.get_pipeline_model_parallel_rank()]
        self.blocks = nn.ModuleList(block(f"blocks.{index}") for index in held.tolist())
        self.rotary = layers.RotaryPositionEmbedding(HEAD_SIZE, rotary_base=1e6)
        if ps.is_pipeline_first_stage() or ps.is_pipeline_last_stage():
            # One name on both stages ties the embedding to the head.
            self.embedding = layers.VocabParallelEmbedding(
                VOCAB, HIDDEN, sequence_parallel=True, name="embedding"
            )
        if ps.is_pipeline_last_stage():
            self.norm = layers.RMSNorm(HIDDEN, sequence_parallel=True, name="norm")

    def forward(self, x: torch.Tensor, cu_seqlens: torch.Tensor) -> torch.Tensor:
        if ps.is_pipeline_first_stage():
            x = self.embedding(x)
        angles = self.rotary(LENGTH, device=x.device)
        for layer in self.blocks:
            x = layer(x, rotary_pos_emb=angles, cu_seqlens=cu_seqlens)
        return self.embedding.logits(self.norm(x)) if ps.is_pipeline_last_stage() else x


def pack(number: int) -> tuple[torch.Tensor, torch.Tensor, dict[str, torch.Tensor]]:
    """This rank's share of one pack's inputs and targets, and the documents' boundaries."""
    draw = random.Random(number)
    pairs: list[tuple[int, int]] = []
    ends = [0]
    while len(pairs) < LENGTH:
        text = draw.choice(DOCUMENTS)
        pairs += zip(text, text[1:] + b"\n", strict=True)
        ends.append(min(len(pairs), LENGTH))
    inputs, targets = layers.split_sequence(torch.tensor(pairs[:LENGTH])).split(1, dim=1)
    return inputs, targets, {"cu_seqlens": torch.tensor(ends)}


def loss_of(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    losses = layers.vocab_parallel_cross_entropy(logits, targets, vocab_size=VOCAB)
    return losses.sum() / (LENGTH * PACKS)  # gradients are summed over microbatches and ranks


def train(folder: str, steps: int, in_fp32: bool, device: str) -> None:
    ps.manual_seed(0)
    stage = Qwen3Moe().to(device)
    model = layers.data_parallel(stage, param_dtype=None if in_fp32 else torch.bfloat16)
    in_blocks = stage.blocks.named_parameters()
    matrices = [p for name, p in in_blocks if p.dim() > 1 and "router" not in name]
    others = [p for p in stage.parameters() if p not in set(matrices)]
    optimizers = [
        layers.WholeTensorOptimizer(model, torch.optim.Muon, matrices, lr=0.01),
        torch.optim.AdamW(others, lr=0.01),
    ]
    manager = fp8.Fp8Manager(model, fp8.DelayedScaling(amax_history_len=16))
    balancer = layers.Balancer(model)
    own_packs = range(PACKS)[ps.get_data_parallel_rank() :: ps.get_data_parallel_world_size()]
    pipeline = layers.Pipeline(model, loss_of, microbatches=len(own_packs))

    checkpoints = layers.Checkpoints(folder, keep=2)
    latest = checkpoints.load_latest(model, optimizers)
    for step in range(latest.step + 1 if latest else 1, steps + 1):
        inputs, targets, kwargs = zip(*(pack(step * PACKS + n) for n in own_packs), strict=True)
        inputs, targets = (tuple(x.to(device) for x in some) for some in (inputs, targets))
        with fp8.autocast(not in_fp32, recipe=manager.recipe), balancer.step(LENGTH * PACKS):
            loss = pipeline.step(inputs, targets, kwargs=kwargs)
        norm = layers.clip_grad_norm_(model, 1.0)
        manager.update()
        for optimizer in optimizers:
            if norm.isfinite():  # otherwise FP8 has overflowed somewhere, and all skip the step
                optimizer.step()
            optimizer.zero_grad()
        if step % 5 == 0:
            checkpoints.save(step, model, optimizers, blocking=False)
        if dist.get_rank() == 0:
            print(f"step {step:3}  loss {loss:.6f}  gradient norm {norm:.6f}")
    checkpoints.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="for checkpoints; the run goes on from its latest")
    parser.add_argument("--fp32", action="store_true", help="use neither bf16 nor FP8")
    for flag, default in {"--steps": 10, "--tp": 1, "--cp": 1, "--pp": 1, "--ep": 1}.items():
        parser.add_argument(flag, type=int, default=default, help="(default: %(default)s)")
    flags = parser.parse_args()
    launch = ps.init_distributed()
    ps.initialize_model_parallel(
        flags.tp, flags.pp, context_parallel_size=flags.cp, expert_model_parallel_size=flags.ep
    )
    train(flags.folder, flags.steps, flags.fp32, launch.device or "cpu")
    dist.destroy_process_group()
