"""A training step on SmolLM2-135M's shape, after `parallelize` and under transformers' own TP.

`python -m benchmarks.convert_step --layers 6` runs a shorter model.
"""

import argparse
import math
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
import transformers
from torch import nn

import layers
import parallel_state as ps

from .convert_compare import load_in_transformers_tp
from .harness import Row, on_ranks, print_table, race, versus

_LAYERS = 30
_RANKS = 3  # the only size above 1 that divides 9 heads and 3 KV heads
_TOKENS = 256
_ROUNDS = 7


def run(layer_count: int = _LAYERS, tokens: int = _TOKENS, rounds: int = _ROUNDS) -> Iterator[Row]:
    times = on_ranks(_RANKS, _measure, layer_count, tokens, rounds)
    work = f"TP {_RANKS} step of SmolLM2-135M's shape, {layer_count} layers, {tokens} tokens"
    yield versus(work, times, "transformers", 1.2)


def _smollm2(layer_count: int) -> transformers.PreTrainedModel:
    config = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=layer_count,
        num_attention_heads=9,
        num_key_value_heads=3,
        max_position_embeddings=8192,
        rms_norm_eps=1e-5,
        rope_parameters={"rope_type": "default", "rope_theta": 100000.0},
        tie_word_embeddings=True,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def _measure(layer_count: int, tokens: int, rounds: int) -> dict[str, float]:
    """Each one's seconds for a forward pass, a backward pass and an update."""
    transformers.logging.disable_progress_bar()
    ps.initialize_model_parallel(_RANKS)
    torch.manual_seed(0)
    model = _smollm2(layer_count)
    ids = torch.randint(model.config.vocab_size, (1, tokens))
    peer = load_in_transformers_tp(model)
    steps = {"ours": _step_of(layers.parallelize(model), ids), "transformers": _step_of(peer, ids)}

    # The second loss depends on the first step's gradients.
    for number in (1, 2):
        ours, theirs = (step() for step in steps.values())
        if not math.isclose(ours, theirs, rel_tol=1e-4):
            raise RuntimeError(
                f"The loss of step {number} is {ours} after parallelize() and {theirs} under "
                "transformers' TP, so their times cannot be compared."
            )
    return race(steps, rounds, wait=dist.barrier)


def _step_of(model: nn.Module, ids: torch.Tensor) -> Callable[[], float]:
    # One tensor at a time, since transformers' model mixes DTensors and plain tensors.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, foreach=False)

    def step() -> float:
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.convert_step", description=__doc__)
    parser.add_argument("--layers", type=int, default=_LAYERS, help=f"default: {_LAYERS}")
    parser.add_argument("--tokens", type=int, default=_TOKENS, help=f"default: {_TOKENS}")
    options = parser.parse_args()
    print_table(run(options.layers, options.tokens))
