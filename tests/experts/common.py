"""A mixture of experts as the textbook has it, token by token."""

from itertools import pairwise

import torch

import layers
from tests.layer_tests import cases, dense

HIDDEN, FFN, EXPERTS = 8, 4, 4
DOUBLE = {"params_dtype": torch.float64}


def moe(**options):
    return layers.MoE(HIDDEN, FFN, EXPERTS, **{"name": "moe", **DOUBLE, **options})


def randomize(layer):
    return cases.randomize(layer, scale=1 / 2)


def dense_moe(x, weights, *, padding, bounds, top_k=2, aux_loss_coeff=0, z_loss_coeff=0, **options):
    """The output for [sequence, batch, hidden], the two losses, and each expert's load."""
    logits = x @ weights["router_weight"].T
    scores = logits.sigmoid() if options.get("score_function") == "sigmoid" else logits.softmax(-1)
    best = scores.topk(top_k)
    is_chosen = torch.zeros_like(scores).scatter(-1, best.indices, 1) * ~padding[..., None]
    gates = scores * is_chosen / best.values.sum(-1, keepdim=True)

    def mlp(own):
        return dense.linear(dense.activate(dense.linear(x, own, "fc1_"), "swiglu"), own, "fc2_")

    stacks = {name: stack for name, stack in weights.items() if name.startswith("fc")}
    y = sum(
        gates[..., expert, None] * mlp({name: stack[expert] for name, stack in stacks.items()})
        for expert in range(scores.shape[-1])
    )
    if shared := dense.under("shared_expert.", weights):
        y = y + mlp(shared) * ~padding[..., None]

    tokens = (~padding).sum()
    aux = 0
    for sample in range(x.shape[1]):
        for start, stop in pairwise(bounds):
            real = start + (~padding[start:stop, sample]).nonzero()[:, 0]
            if len(real):
                shares = is_chosen[real, sample].mean(0) * scores.shape[-1] / top_k
                own = scores[real, sample]
                means = (own / own.sum(1, keepdim=True)).mean(0)
                aux = aux + (shares * means).sum() * len(real) / tokens
    z = logits.logsumexp(-1)[~padding].square().mean()
    return y, aux_loss_coeff * aux, z_loss_coeff * z, is_chosen.sum((0, 1)).long()
