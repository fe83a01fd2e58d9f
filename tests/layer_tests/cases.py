"""Every layer in every communication mode beside its dense float64 formula, for any back end."""

import itertools
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F

import layers
import parallel_state as ps
from tests.layer_tests import dense

# Divisible by every TP size from 1 to 4.
LENGTH, BATCH, HIDDEN, FFN, HEADS, VOCAB = 24, 2, 96, 48, 12, 11
TOLERANCE = {torch.float64: 1e-11, torch.float32: 3e-5, torch.bfloat16: 6e-2}
RMS = {"normalization": "RMSNorm", "zero_centered_gamma": True}


def draw(*shape, seed=0):
    """Values that bf16 holds exactly, so that every dtype starts from the same numbers."""
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).bfloat16().double()


def assert_near(found, expected, tolerance, what, floor=0.0):
    assert found.shape == expected.shape, what
    error = (found.detach().cpu().double() - expected).norm() / max(expected.norm(), floor, 1e-30)
    assert error <= tolerance, f"{what}: relative error {error:.2e}"


def parameters_of(layer):
    for path, module in layer.named_modules():
        for name, spec in getattr(module, "shard_specs", {}).items():
            yield f"{path}.{name}".lstrip("."), getattr(module, name), spec


def randomize(layer, scale=1 / 8):
    """Give the layer weights under which no term is trivial, and return them whole."""
    shapes = {key: spec.global_shape for key, _, spec in parameters_of(layer)}
    weights = {
        name: draw(*shape, seed=seed) * scale
        for seed, (name, shape) in enumerate(shapes.items(), 10)
    }
    biases = {name: torch.zeros_like(b) for name, b in layer.named_buffers() if "router" in name}
    layers.load_full_state_dict(layer, weights | biases)
    return {name: weight.requires_grad_() for name, weight in weights.items()}


def assert_gradients(layer, weights, tolerance, what, field="grad"):
    """Every rank's copy of every piece must be complete."""
    # A key's bias has no true gradient.
    floor = max(weight.grad.norm() for weight in weights.values()) * 1e-2
    for key, parameter, spec in parameters_of(layer):
        grad = getattr(parameter, field, parameter.grad)
        for piece in spec.pieces:
            assert_near(
                grad[piece.in_local],
                weights[key].grad[piece.in_whole],
                tolerance,
                f"{what}: {key}",
                floor,
            )


def own(x, dim, context=None):
    """This rank's part of `x` along `dim`: 0 is the sequence, -1 the features, None all of it."""
    context = context or ps.current()
    return (
        x
        if dim is None
        else x.chunk(context.layout.tp, dim)[context.layout.index(context.rank, "tp")]
    )


def compare(layer, formula, width, input_dim, output_dim, *, what, tolerance=None, call=None):
    like = next(layer.parameters())
    tolerance = tolerance or TOLERANCE[like.dtype]
    weights, x = randomize(layer), draw(LENGTH, BATCH, width).requires_grad_()
    expected = formula(x, weights)
    incoming = draw(*expected.shape, seed=1)
    expected.backward(incoming)

    mine = own(x.detach(), input_dim).to(like).requires_grad_()
    found = (call or layer)(mine)
    found.backward(own(incoming, output_dim).to(found))
    assert_near(found, own(expected.detach(), output_dim), tolerance, f"{what}: output")
    assert_near(mine.grad, own(x.grad, input_dim), tolerance, f"{what}: input gradient")
    assert_gradients(layer, weights, tolerance, what)


def check_linears(common):
    for mode, split, bias in itertools.product(
        (None, "column", "row"), (False, True), (True, False)
    ):
        tokens = 0 if split else None
        dims = (-1 if mode == "row" else tokens), (-1 if mode == "column" else tokens)
        options = {"parallel_mode": mode, "sequence_parallel": split, "bias": bias}
        compare(
            layers.Linear(HIDDEN, FFN, **options, **common),
            dense.linear,
            HIDDEN,
            *dims,
            what=f"Linear {options}",
        )
        if mode != "row":
            options |= {} if bias else RMS
            layer = layers.LayerNormLinear(HIDDEN, FFN, **options, **common)
            compare(
                layer,
                partial(dense.norm_linear, **options),
                HIDDEN,
                *dims,
                what=f"LayerNormLinear {options}",
            )


def check_norms(common):
    for kind, split, centred in itertools.product(
        ("LayerNorm", "RMSNorm"), (False, True), (False, True)
    ):
        layer = getattr(layers, kind)(
            HIDDEN, zero_centered_gamma=centred, sequence_parallel=split, **common
        )
        formula = partial(dense.norm, normalization=kind, zero_centered_gamma=centred)
        tokens = 0 if split else None
        compare(
            layer, formula, HIDDEN, tokens, tokens, what=f"{kind} split={split} centred={centred}"
        )


def check_mlps(common):
    modes = itertools.product((True, False), (False, True))
    activations = itertools.cycle(("gelu", "swiglu", "relu", "geglu", "silu"))
    for (parallel, split), extra in itertools.product(modes, ({}, {}, {}, RMS, {"bias": False})):
        options = {
            "set_parallel_mode": parallel,
            "sequence_parallel": split,
            "activation": next(activations),
            **extra,
        }
        layer, tokens = layers.LayerNormMLP(HIDDEN, FFN, **options, **common), 0 if split else None
        # Rounding flips a few of ReLU's decisions, and each flip is a whole term of the gradient.
        loose = (
            0.15
            if options["activation"] == "relu" and common["params_dtype"] == torch.bfloat16
            else None
        )
        formula = partial(dense.mlp, **options)
        compare(
            layer, formula, HIDDEN, tokens, tokens, what=f"LayerNormMLP {options}", tolerance=loose
        )


def transformer_variants(tp):
    """Pairs of constructor options and what the call is given."""
    few = 3 if tp == 3 else 2
    padding = (torch.arange(LENGTH) >= torch.tensor([[LENGTH], [17]]))[:, None, None]
    llama = {"activation": "swiglu", "bias": False, "normalization": "RMSNorm"}
    return [
        ({}, {}),
        ({"num_gqa_groups": few, **llama}, {"rotary_span": 8}),
        (
            {"num_gqa_groups": 1, "qk_norm_type": "RMSNorm", "qk_norm_before_rope": True},
            {"rotary_span": 4},
        ),
        (
            {"num_gqa_groups": few, "fuse_qkv_params": True, "qk_norm_type": "LayerNorm"},
            {"rotary_span": 8},
        ),
        ({"fuse_qkv_params": True, "self_attn_mask_type": "no_mask", **RMS}, {}),
        ({"num_gqa_groups": 1, "fuse_qkv_params": True, "qkv_weight_interleaved": False}, {}),
        ({"self_attn_mask_type": "padding"}, {"mask": padding}),
        (
            {"self_attn_mask_type": "padding_causal", "num_gqa_groups": few},
            {"mask": padding.flip(-1)},
        ),
        ({"self_attn_mask_type": "arbitrary"}, {"mask": draw(BATCH, 1, LENGTH, LENGTH) > 0.5}),
        ({}, {"bounds": [0, 5, 5, 14, 24], "rotary_span": 8}),
    ]


def call_transformer(layer, mask=None, bounds=None, rotary_span=0):
    device = next(layer.parameters()).device
    angles = None
    if rotary_span:  # in float64, which the library's own float32 angles would not allow
        rates = 10000.0 ** -(torch.arange(0, rotary_span, 2, dtype=torch.float64) / rotary_span)
        angles = (torch.arange(LENGTH)[:, None] * rates).repeat(1, 2)[:, None, None].to(device)
        angles = angles if next(layer.parameters()).dtype == torch.float64 else angles.float()
    return partial(
        layer,
        attention_mask=None if mask is None else mask.to(device),
        rotary_pos_emb=angles,
        cu_seqlens=bounds and torch.tensor(bounds, dtype=torch.int32, device=device),
    )


def build_transformer(**options):
    return layers.TransformerLayer(
        HIDDEN, FFN, HEADS, **{"hidden_dropout": 0, "attention_dropout": 0, **options}
    )


def check_transformers(common):
    variants = transformer_variants(ps.get_tensor_model_parallel_world_size())
    runs = [(*variant, True, split) for variant in variants for split in (False, True)]
    for options, given, parallel, split in [*runs, (*variants[2], False, False)]:
        layer = build_transformer(
            set_parallel_mode=parallel, sequence_parallel=split, **options, **common
        )
        formula = partial(dense.transformer, heads=HEADS, **options, **given)
        tokens = 0 if split else None
        what = f"TransformerLayer {options} {list(given)} parallel={parallel} split={split}"
        compare(
            layer, formula, HIDDEN, tokens, tokens, what=what, call=call_transformer(layer, **given)
        )


def check_vocabulary(common):
    """A tied embedding, head and loss, on vocabularies that leave a rank some or only padding."""
    for size, split, smoothing in itertools.product((VOCAB, 5), (False, True), (0.0, 0.1)):
        tokens, target = torch.randint(
            size, (2, LENGTH, BATCH), generator=torch.Generator().manual_seed(0)
        )
        target[::5] = -100
        layer = layers.VocabParallelEmbedding(size, HIDDEN, sequence_parallel=split, **common)
        weights, device = randomize(layer), layer.weight.device
        logits = weights["weight"][tokens].sin() @ weights["weight"].T
        expected = F.cross_entropy(
            logits.movedim(-1, 1), target, reduction="none", label_smoothing=smoothing
        )
        expected.backward(draw(LENGTH, BATCH))

        mine = layer.logits(layer(tokens.to(device)).sin())
        found = layers.vocab_parallel_cross_entropy(
            mine, target.to(device), smoothing, vocab_size=size, backend=common["backend"]
        )
        found.backward(draw(LENGTH, BATCH).to(found))
        what = f"vocabulary {size} split={split} smoothing={smoothing}"
        tolerance = TOLERANCE[layer.weight.dtype]
        assert_near(found, expected.detach(), tolerance, what)
        assert_gradients(layer, weights, tolerance, what)
        real = sum(piece.sizes[0] for piece in layer.shard_specs["weight"].pieces)
        assert not layer.weight.grad[real:].any() and not layer.weight[real:].any()


CHECKS = check_linears, check_norms, check_mlps, check_transformers, check_vocabulary


def check_all(backend, dtype, device="cpu"):
    """Call this on every rank, after `initialize_model_parallel`."""
    assert dist.is_initialized()
    for check in CHECKS:
        check({"backend": backend, "params_dtype": dtype, "device": device})
