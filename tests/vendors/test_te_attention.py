"""Our attention modules beside Transformer Engine's, which in float32 are its own Python."""

import ast
import contextlib
import functools
import importlib
import inspect

import pytest
import torch

import layers
import parallel_state as ps
from layers._modules.te_positions import _POSITIONS

from .compare import assert_same, randomize
from .hosts import TE, on

QUERIES, KEYS, BATCH, HIDDEN, HEADS = 8, 12, 3, 32, 4


def padding(length, *ends):
    return (torch.arange(length) >= torch.tensor(ends)[:, None])[:, None, None]


def results_of(module, inputs, arguments):
    """Every output and gradient. Tensors of floats among `arguments` get one too."""
    leaves = {
        name: value.detach().requires_grad_()
        for name, value in [*enumerate(inputs), *arguments.items()]
        if torch.is_tensor(value) and value.is_floating_point() and name != "rotary_pos_emb"
    }
    given = {name: leaves.get(name, value) for name, value in arguments.items()}
    outputs = module(*(leaves[index] for index in range(len(inputs))), **given)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(1)
    sum((y * torch.randn(y.shape, generator=generator)).sum() for y in outputs).backward()
    leaves |= {name: p for name, p in module.named_parameters() if p.numel()}
    found = {f"output {index}": y.detach() for index, y in enumerate(outputs)}
    return found | {str(name): leaf.grad for name, leaf in leaves.items()}


def compare(rank, kind, sizes, options, inputs, **arguments):
    attention = importlib.import_module("transformer_engine.pytorch.attention.multi_head_attention")
    rope = importlib.import_module("transformer_engine.pytorch.attention.rope")
    attention.apply_rotary_pos_emb = lambda *args, **kwargs: rope.apply_rotary_pos_emb(
        *args, **kwargs | {"fused": False}
    )
    with rank.as_current_device():
        theirs = randomize(getattr(rank.te, kind)(*sizes, **options))
        expected = results_of(theirs, inputs, arguments)
    ours = getattr(layers, kind)(*sizes, **options)
    ours.load_state_dict(theirs.state_dict(), strict=True)
    try:
        assert_same(results_of(ours, inputs, arguments), expected, 2e-5)
    except AssertionError as error:
        raise AssertionError(f"{kind} {options} {list(arguments)}: {error}") from error


def tokens(length, *features, order="sbhd"):
    x = torch.randn(length, BATCH, *features)
    return x.transpose(0, 1).contiguous() if order == "bshd" else x


@on(TE)
def test_dot_product_attention(rank):
    of_queries, of_keys = padding(QUERIES, 8, 3, 5), padding(KEYS, 4, 12, 7)
    cross = {"attention_type": "cross"}
    cases = [
        ({}, QUERIES, {}),
        ({"window_size": (2, 0), "softmax_scale": 0.5}, QUERIES, {}),
        ({"attn_mask_type": "no_mask"}, QUERIES, {"window_size": (1, 3)}),
        ({"attn_mask_type": "padding"}, QUERIES, {"attention_mask": of_queries}),
        ({"attn_mask_type": "padding_causal"}, QUERIES, {"attention_mask": of_queries}),
        (
            {"attn_mask_type": "arbitrary"},
            QUERIES,
            {"attention_mask": torch.rand(BATCH, HEADS, QUERIES, QUERIES).triu(1) > 0.5},
        ),
        ({"attn_mask_type": "no_mask", **cross}, KEYS, {}),
        ({"attn_mask_type": "no_mask", "window_size": (1, 2), **cross}, KEYS, {}),
        ({"attn_mask_type": "causal_bottom_right", **cross}, KEYS, {}),
        *(
            ({"attn_mask_type": kind, **cross}, KEYS, {"attention_mask": (of_queries, of_keys)})
            for kind in ("padding", "padding_causal", "padding_causal_bottom_right")
        ),
    ]
    for options, keys, arguments in cases:
        for order in ("sbhd", "bshd"):
            shapes = (QUERIES, HEADS, 8), (keys, 2, 8), (keys, 2, 8)
            inputs = [tokens(*shape, order=order) for shape in shapes]
            settings = {**options, "num_gqa_groups": 2, "qkv_format": order}
            compare(rank, "DotProductAttention", (HEADS, 8), settings, inputs, **arguments)


@on(TE)
def test_multihead_attention(rank):
    angles = layers.RotaryPositionEmbedding(8)(KEYS)
    neighbours = layers.RotaryPositionEmbedding(8, 0.5, interleaved=True)(KEYS)
    cross = {"attention_type": "cross", "attn_mask_type": "no_mask"}
    cases = [
        ({}, {}),
        ({"qkv_format": "bshd", "window_size": (3, 0)}, {"rotary_pos_emb": angles}),
        (
            {"rotary_pos_interleaved": True, "qk_norm_type": "RMSNorm"},
            {"rotary_pos_emb": neighbours},
        ),
        ({"input_layernorm": True, "return_layernorm_output": True, "return_bias": True}, {}),
        ({"fuse_qkv_params": True}, {"checkpoint_core_attention": True}),
        ({"attn_mask_type": "padding"}, {"attention_mask": padding(QUERIES, 8, 3, 5)}),
        (cross, {"rotary_pos_emb": (angles, 2 * angles)}),
        ({**cross, "input_layernorm": True, "qkv_format": "bshd"}, {}),
        ({**cross, "input_layernorm": True, "fuse_qkv_params": True}, {}),
        ({**cross, "fuse_qkv_params": True, "qkv_weight_interleaved": False, "bias": False}, {}),
    ]
    for options, arguments in cases:
        order = options.get("qkv_format", "sbhd")
        if "attention_type" in options:
            arguments["encoder_output"] = tokens(KEYS, HIDDEN, order=order)
        options = {**options, "num_gqa_groups": 2, "attention_dropout": 0.0}
        inputs = [tokens(QUERIES, HIDDEN, order=order)]
        compare(rank, "MultiheadAttention", (HIDDEN, HEADS), options, inputs, **arguments)


@on(TE)
def test_arrangements_of_a_transformer_layer(rank):
    decoder = {"layer_type": "decoder"}
    post_norm = {"apply_residual_connection_post_layernorm": True}
    for options in [
        {"output_layernorm": True},
        post_norm,
        {**post_norm, "output_layernorm": True},
        {"parallel_attention_mlp": True},
        {"attn_input_format": "bshd", "window_size": (2, 0)},
        decoder,
        {**decoder, **post_norm, "attn_input_format": "bshd", "fuse_qkv_params": True},
    ]:
        order = options.get("attn_input_format", "sbhd")
        arguments = {"encoder_output": tokens(KEYS, HIDDEN, order=order)}
        arguments = arguments if "layer_type" in options else {}
        options = {**options, "hidden_dropout": 0.0, "attention_dropout": 0.0}
        inputs = [tokens(QUERIES, HIDDEN, order=order)]
        compare(rank, "TransformerLayer", (HIDDEN, 64, HEADS), options, inputs, **arguments)


@on(TE)
def test_split_parameters_activations_and_the_norms_output(rank):
    both = {"return_layernorm_output": True, "return_bias": True}
    activations = "qgelu", "srelu", "glu", "qgeglu", "reglu", "sreglu"
    for kind, options in [
        ("Linear", {"parameters_split": ("a", "b_", "c")}),
        ("LayerNormLinear", {"parameters_split": {"a": 8, "b": 40}, **both}),
        ("LayerNormMLP", both),
        ("LayerNormMLP", {"return_layernorm_output": True, "normalization": "RMSNorm"}),
        *(("LayerNormMLP", {"activation": name}) for name in activations),
    ]:
        compare(rank, kind, (HIDDEN, 48), options, [tokens(QUERIES, HIDDEN)])


@on(TE)
def test_rotary_angles(rank):
    linear = {"seq_len_interpolation_factor": 2, "pretrained_max_position_embeddings": 16}
    for options in ({}, {"interleaved": True, "rotary_percent": 0.5, "rotary_base": 99.0}, linear):
        for length in (20, 50):
            expected = rank.te.RotaryPositionEmbedding(16, **options)(length, 3)
            found = layers.RotaryPositionEmbedding(16, **options)(length, 3)
            torch.testing.assert_close(found, expected)


@on(TE)
def test_a_grouped_linear_loads_tes_state(rank):
    theirs = randomize(rank.te.GroupedLinear(3, 8, 4))
    ours = layers.GroupedLinear(3, 8, 4)
    ours.load_state_dict(theirs.state_dict(), strict=True)
    x = torch.randn(5, 8)
    first, last = x[:2] @ theirs.weight0.T + theirs.bias0, x[2:] @ theirs.weight2.T + theirs.bias2
    torch.testing.assert_close(ours(x, [2, 0, 3]), torch.cat([first, last]))


def defaults_of(function):
    parameters = inspect.signature(function).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    return {name: value for name, value in defaults.items() if not name.endswith("y_layer")}


@on(TE)
def test_every_keyword_is_accepted_at_its_default_and_otherwise_gives_no_type_error(rank):
    x, heads = torch.ones(4, 2, 8), torch.ones(4, 2, 2, 4)
    kinds = {
        "Linear": ({"in_features": 8, "out_features": 8}, [x]),
        "LayerNormLinear": ({"in_features": 8, "out_features": 8}, [x]),
        "LayerNormMLP": ({"hidden_size": 8, "ffn_hidden_size": 8}, [x]),
        "LayerNorm": ({"hidden_size": 8}, [x]),
        "RMSNorm": ({"normalized_shape": 8}, [x]),
        "DotProductAttention": ({"num_attention_heads": 2, "kv_channels": 4}, [heads] * 3),
        "MultiheadAttention": ({"hidden_size": 8, "num_attention_heads": 2}, [x]),
        "TransformerLayer": (
            {"hidden_size": 8, "ffn_hidden_size": 8, "num_attention_heads": 2},
            [x],
        ),
        "GroupedLinear": ({"num_gemms": 2, "in_features": 8, "out_features": 8}, [x, [3, 5]]),
        "RotaryPositionEmbedding": ({"dim": 8}, [4]),
    }
    for kind, (sizes, inputs) in kinds.items():
        theirs, ours = getattr(rank.te, kind), getattr(layers, kind)
        keywords = defaults_of(theirs.__init__) | sizes
        of_call = defaults_of(theirs.forward)
        of_call.pop("value_layer", None)
        layer = ours(**keywords)
        layer(*inputs, **of_call)
        for call, given, own in [
            (functools.partial(ours, **sizes), keywords, ours.__init__),
            (functools.partial(layer, *inputs), of_call, ours.forward),
        ]:
            ours_by_name = {*inspect.signature(own).parameters, "device", "params_dtype", "tp_size"}
            for name in given.keys() - ours_by_name:
                with contextlib.suppress(ps.ArgumentError):
                    call(**{name: torch.ones(2, 2) if given[name] is None else True})
    with pytest.raises(ps.ArgumentError, match="does not implement .* softmax_type='learnable'"):
        layers.DotProductAttention(2, 4, softmax_type="learnable")


@on(TE)
def test_a_bias_and_alibi_are_added_as_in_te(rank):
    q, k = torch.randn(QUERIES, BATCH, 6, 8), torch.randn(KEYS, BATCH, 6, 8)
    bias = {"core_attention_bias": torch.randn(1, 6, QUERIES, KEYS)}
    for kind, given in (("pre_scale_bias", bias), ("post_scale_bias", bias), ("alibi", {})):
        found, expected = (
            results_of(
                library.DotProductAttention(6, 8, attn_mask_type="no_mask", softcap=2.0),
                (q, k, k),
                {"core_attention_bias_type": kind, **given},
            )
            for library in (layers, rank.te)
        )
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@on(TE)
def test_every_public_name_of_tes_is_ours_or_says_what_to_use(rank):
    tree = ast.parse(inspect.getsource(rank.te))
    imports = [node for node in tree.body if isinstance(node, ast.ImportFrom)]
    names = {alias.name for node in imports for alias in node.names if alias.name[0] != "_"}
    assert len(names) > 60
    missing = {name for name in names if not hasattr(layers, name)}
    assert missing == {"load_framework_extension", "torch_version"}  # which it uses itself
    for name, order in _POSITIONS.items():
        parameters = inspect.signature(getattr(rank.te, name, rank.te.LayerNorm)).parameters
        assert list(parameters)[: len(order.split())] == order.split()
