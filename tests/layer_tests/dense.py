"""The layers as textbook formulas on whole tensors. Nothing here comes from the library."""

import math

import torch


def under(prefix, weights):
    return {
        key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)
    }


def norm(
    x, weights, prefix="", *, normalization="LayerNorm", zero_centered_gamma=False, eps=1e-5, **_
):
    if normalization == "LayerNorm":
        x = x - x.mean(-1, keepdim=True)
    gamma = weights[f"{prefix}weight"] + zero_centered_gamma
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * gamma + weights.get(
        f"{prefix}bias", 0
    )


def linear(x, weights, prefix="", **_):
    return x @ weights[f"{prefix}weight"].T + weights.get(f"{prefix}bias", 0)


def norm_linear(x, weights, **options):
    return linear(norm(x, weights, "layer_norm_", **options), weights)


def activate(x, kind):
    if kind in ("geglu", "swiglu"):
        gate, up = x.chunk(2, -1)
        return activate(gate, {"geglu": "gelu", "swiglu": "silu"}[kind]) * up
    if kind == "gelu":
        return x / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x * torch.sigmoid(x) if kind == "silu" else x.clamp(min=0)


def mlp(x, weights, *, activation="gelu", **options):
    inner = linear(norm(x, weights, "layer_norm_", **options), weights, "fc1_")
    return linear(activate(inner, activation), weights, "fc2_")


def rotate(x, places, span):
    """Rotary positions, as a product of complex numbers."""
    rates = 10000.0 ** -(torch.arange(0, span, 2, dtype=torch.float64) / span)
    turn = torch.polar(torch.ones((), dtype=torch.float64), (places[:, None] * rates))[
        :, None, None
    ]
    turned = torch.complex(x[..., : span // 2], x[..., span // 2 : span]) * turn
    return torch.cat([turned.real, turned.imag, x[..., span:]], -1)


def project_qkv(x, weights, heads, groups, options):
    size = x.shape[-1] // heads
    if not options.get("fuse_qkv_params"):
        return [
            linear(x, weights, name).unflatten(-1, (-1, size))
            for name in ("query_", "key_", "value_")
        ]
    joined = linear(x, weights).unflatten(-1, (-1, size))
    if not options.get("qkv_weight_interleaved", True):
        return joined.split([heads, groups, groups], -2)
    each = joined.unflatten(-2, (groups, -1))
    return each[..., :-2, :].flatten(-3, -2), each[..., -2, :], each[..., -1, :]


def transformer(x, weights, heads, *, mask=None, bounds=None, rotary_span=0, **options):
    length, groups = x.shape[0], options.get("num_gqa_groups", heads)
    attention = under("self_attention.", weights)
    qkv = under("self_attention.layernorm_qkv.", weights)
    q, k, v = project_qkv(norm(x, qkv, "layer_norm_", **options), qkv, heads, groups, options)

    bounds = bounds or [0, length]
    owner = torch.tensor([sum(at >= bound for bound in bounds) - 1 for at in range(length)])
    places = torch.arange(length) - torch.tensor(bounds)[owner]

    def turn(pair):
        return [rotate(part, places, rotary_span) for part in pair] if rotary_span else pair

    def normalize(pair):
        settings = {**options, "normalization": options.get("qk_norm_type"), "eps": 1e-6}
        if settings["normalization"] is None:
            return pair
        return [
            norm(part, attention, f"{name}_norm.", **settings)
            for part, name in zip(pair, "qk", strict=True)
        ]

    q, k = (
        turn(normalize([q, k])) if options.get("qk_norm_before_rope") else normalize(turn([q, k]))
    )
    k, v = (part.repeat_interleave(heads // groups, 2) for part in (k, v))
    hidden = owner[:, None] != owner
    if "causal" in options.get("self_attn_mask_type", "causal"):
        hidden = hidden | torch.ones(length, length, dtype=torch.bool).triu(1)
    if mask is not None:
        hidden = hidden | mask
    scores = torch.einsum("qbhd,kbhd->bhqk", q, k) / math.sqrt(q.shape[-1])
    probabilities = scores.masked_fill(hidden, -1e300).softmax(-1) * ~hidden
    x = x + linear(torch.einsum("bhqk,kbhd->qbhd", probabilities, v).flatten(2), attention, "proj.")
    return x + mlp(x, under("layernorm_mlp.", weights), **options)
