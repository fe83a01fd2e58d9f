"""Greedy decoding of 512 tokens with a KV cache, beside a whole pass for each token."""

from collections.abc import Iterator
from functools import partial

import torch

import layers

from .harness import Row, on_ranks, race, versus

_TOKENS = 512


def run() -> Iterator[Row]:
    yield versus(f"Decoding {_TOKENS} tokens", on_ranks(None, _measure), "No cache", 5)


@torch.no_grad()
def _decode(model: layers.GPT, is_cached: bool) -> torch.Tensor:
    cache = layers.InferenceParams(1, _TOKENS)
    tokens = torch.zeros(1, 1, dtype=torch.long)
    for _ in range(_TOKENS):
        cache.pre_step({0: 1})
        logits = model(tokens[-1:], inference_params=cache) if is_cached else model(tokens)
        tokens = torch.cat([tokens, logits[-1:].argmax(-1)])
    return tokens


def _measure() -> dict[str, float]:
    model = layers.GPT(256, 256, num_layers=4, num_attention_heads=4).eval()
    return race(
        {"ours": partial(_decode, model, True), "No cache": partial(_decode, model, False)}, 1
    )
