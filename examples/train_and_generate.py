"""Reinforcement learning in small: a training layout feeds a generation layout every step.

    torchrun --standalone --nproc-per-node 2 -m examples.train_and_generate

The policy is split over all ranks. Each rank also has a whole copy, with which it samples its
share of the sequences. The policy is rewarded for even tokens.
"""

import torch
import torch.distributed as dist

import layers
import parallel_state as ps

VOCAB, LENGTH, SEQUENCES, STEPS = 16, 8, 32, 20


def build_gpt() -> layers.GPT:
    return layers.GPT(VOCAB, hidden_size=32, num_layers=2, num_attention_heads=4)


@torch.no_grad()
def generate(model: layers.GPT, noise: torch.Tensor) -> torch.Tensor:
    """Tokens as [LENGTH + 1, sequences], sampled with that Gumbel noise. The first is a prompt."""
    sequences = noise.shape[1]
    cache = layers.InferenceParams(sequences, LENGTH)
    tokens = [torch.zeros(1, sequences, dtype=torch.long, device=noise.device)]
    for draw in noise:
        cache.pre_step(dict.fromkeys(range(sequences), 1))
        tokens.append((model(tokens[-1], inference_params=cache) + draw).argmax(-1))
    return torch.cat(tokens)


def main() -> None:
    launch = ps.init_distributed()
    device = torch.device(launch.device or "cpu")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    training = ps.create_context(ps.Layout(ranks, tp=ranks))
    generation = ps.create_context(ps.Layout(ranks))
    ps.manual_seed(0)
    with ps.use(training):
        policy = build_gpt().to(device)
    with ps.use(generation):
        sampler = build_gpt().to(device).eval()
    optimizer = torch.optim.AdamW(policy.parameters(), lr=3e-3)

    refresh = layers.reshard(policy, sampler)
    for step in range(1, STEPS + 1):
        noise = -torch.empty(LENGTH, SEQUENCES, VOCAB).exponential_().log()  # alike on all ranks
        own = generate(sampler, noise.chunk(ranks, dim=1)[rank].to(device))
        shares = [torch.empty_like(own) for _ in range(ranks)]
        dist.all_gather(shares, own)
        tokens = torch.cat(shares, dim=1)

        rewards = (tokens[1:] % 2 == 0).float()
        negative_log_probs = policy.loss(policy(tokens[:-1]), tokens[1:])
        (negative_log_probs * (rewards - rewards.mean())).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        refresh()
        if rank == 0:
            print(f"step {step:2}  reward {rewards.mean():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
