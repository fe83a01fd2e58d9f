"""Planning tensor parallelism: the shard of each linear layer and embedding, and their blocks."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from parallel_state import LayoutError, ShardSpec
from parallel_state._groups import Coordinates
from parallel_state._sharding import Span, cut, equal_shares, whole
from parallel_state._validation import ceil_div

from .._modules import look_up_own_rows, shard_specs_of
from .._ops import (
    copy_to_tensor_model_parallel_region,
    gather_from_tensor_model_parallel_region,
    reduce_from_tensor_model_parallel_region,
)
from . import transformers_private
from .blocks import Block
from .conversion import Conversion, PlannedShard, is_container, own_parameters
from .linear import ConvertedLinear, LinearPlan
from .operations import Forward, one_operation
from .plan import (
    EMBEDDING_STYLES,
    LATENT,
    LINEAR_STYLES,
    PARTIAL,
    WHOLE_STYLES,
    LinearStyle,
    Styles,
)

_KEYS_AND_VALUES = ("k_proj", "v_proj", "wk", "wv", "key", "value", "k", "v")


def is_plain_linear(module: nn.Module) -> bool:
    """Whether `module` is a linear layer that nothing has patched, parametrized or declared."""
    is_linear = type(module) is nn.Linear or transformers_private.is_transposed_linear(module)
    names = {name for name, _ in own_parameters(module)}
    is_unchanged = "forward" not in vars(module) and not shard_specs_of(module)
    return is_linear and is_unchanged and names - {"bias"} == {"weight"}


def is_plain_embedding(module: nn.Module | None) -> bool:
    """Whether `module` is one table, whose rows can be looked up on different ranks."""
    if not isinstance(module, nn.Embedding) or shard_specs_of(module):
        return False
    is_by_row = module.max_norm is None and not module.scale_grad_by_freq
    return is_by_row and [name for name, _ in module.named_parameters()] == ["weight"]


def plan_tensor_parallel(
    conversion: Conversion,
    styles: Styles,
    blocks: dict[nn.Module, Block],
    without_fp8: set[nn.Module],
    routers: set[nn.Module],
) -> None:
    """Plan every linear layer's replacement, and the shards that `styles` ask for.

    Args:
        blocks: The blocks that sequence parallelism has made. The other ones are added.
        routers: Unless they are split, they stay `nn.Linear`, since models read their weights.
    """
    styles = styles if conversion.sizes["tp"] > 1 else {}
    partial_modules = set(conversion.on_own_tokens)
    for target, style in styles.items():
        if isinstance(target, tuple):
            _plan_parameter(conversion, *target, style)
        elif style == PARTIAL:
            partial_modules.update(target.modules())
        elif style == LATENT:
            _plan_latent_projection(conversion, target)
        elif style in EMBEDDING_STYLES and is_plain_embedding(target):
            _plan_embedding(conversion, target, by_rows=style == "embedding_rowwise")
        elif style not in WHOLE_STYLES and not (style in LINEAR_STYLES and is_plain_linear(target)):
            raise LayoutError(
                f"The plan gives {conversion.name_of(target)} the style {style!r}, which cannot "
                f"split a {type(target).__name__}. Linear layers must be plain nn.Linear. Pass a "
                "plan that leaves out its block."
            )

    for module in conversion.paths:
        is_partial = module in partial_modules
        style_name = styles.get(module)
        if is_plain_linear(module) and (module not in routers or style_name in LINEAR_STYLES):
            uses_fp8 = module not in without_fp8 and module not in routers
            _plan_linear(conversion, module, style_name, is_partial, blocks, uses_fp8)
        elif is_partial and not transformers_private.is_stacked_experts(module):
            for name, _ in own_parameters(module):
                _plan_parameter(conversion, module, name, PARTIAL)
        if isinstance(module, nn.TransformerEncoderLayer | nn.TransformerEncoder):
            conversion.edit(module, _disable_fast_path)


def _disable_fast_path(encoder: nn.Module) -> None:
    """In evaluation, torch's encoder would read its linear layers' weights and not call them."""
    vars(encoder).update(activation_relu_or_gelu=0, use_nested_tensor=False)


def _plan_linear(
    conversion: Conversion,
    linear: Any,
    style_name: str | None,
    is_partial: bool,
    blocks: dict[nn.Module, Block],
    uses_fp8: bool,
) -> None:
    style = LINEAR_STYLES.get(style_name or "", LinearStyle())
    is_transposed = transformers_private.is_transposed_linear(linear)
    output_dim, input_dim = (1, 0) if is_transposed else (0, 1)
    outputs, inputs = linear.weight.shape[output_dim], linear.weight.shape[input_dim]
    if style.mode == "row" and style.is_whole_outside and inputs % conversion.sizes["tp"]:
        style = LinearStyle()  # which takes and returns the same
    shapes = {name: tuple(parameter.shape) for name, parameter in own_parameters(linear)}
    specs = {name: whole(shape, partial_grad=is_partial) for name, shape in shapes.items()}
    block = Block()
    if style.mode is not None:
        block = _block_around(conversion, linear, blocks)
    if style.mode == "column":
        spans = _output_spans(conversion, linear, outputs, style, style_name == "unit_colwise")
        is_copied = any(len(span.holders or ()) > 1 for span in spans)
        for name, shape in shapes.items():
            dim = output_dim if name == "weight" else 0
            specs[name] = replace(cut(shape, dim, spans), partial_grad=is_copied)
    elif style.mode == "row":
        if not style.is_whole_outside:
            _require_whole_heads(conversion, linear, inputs)
        specs["weight"] = _equal_shard(conversion, linear, "weight", input_dim)

    for name, spec in specs.items():
        conversion.shards[linear, name] = PlannedShard(spec)
    has_adapter = transformers_private.is_adapter_wrapper(conversion.parents[linear])
    plan = LinearPlan(style, specs, block, uses_fp8, has_adapter, is_transposed)
    config = conversion.layer_config(linear, linear.weight.device)
    conversion.replacements[linear] = partial(ConvertedLinear, linear, plan, config)


def _block_around(
    conversion: Conversion, module: nn.Module, blocks: dict[nn.Module, Block]
) -> Block:
    """The block that `module` is in. If there is none, the module that calls it becomes one."""
    caller, _ = _caller_of(conversion, module)
    if (block := enclosing_block(conversion, module, blocks, caller)) is None:
        block = blocks[caller] = Block()
        conversion.override(caller, block.forward)
    return block


def enclosing_block(
    conversion: Conversion,
    module: nn.Module,
    blocks: Mapping[nn.Module, Block],
    caller: nn.Module | None = None,
) -> Block | None:
    """The innermost block around `module`. Beyond any `caller`, only a gathered one counts."""
    is_beyond = False
    while module in conversion.parents:
        module = conversion.parents[module]
        if module in blocks and not (is_beyond and type(blocks[module]) is Block):
            return blocks[module]
        is_beyond |= module is caller
    return None


def _caller_of(conversion: Conversion, module: nn.Module) -> tuple[nn.Module, str]:
    """The module whose `forward` calls `module` or its adapter, and the name that it calls."""
    while True:
        parent = conversion.parents[module]
        only_holds = is_container(parent) or transformers_private.is_adapter_wrapper(parent)
        if parent not in conversion.parents or not only_holds:
            return parent, conversion.paths[module].rpartition(".")[2]
        module = parent


def _output_spans(
    conversion: Conversion, linear: nn.Module, size: int, style: LinearStyle, is_by_head: bool
) -> list[Span]:
    """This rank's share of the `size` output features of a column-parallel layer."""
    ranks, rank = conversion.sizes["tp"], conversion.coordinates.ranks["tp"]
    if style.is_whole_outside:  # padded, so any vocabulary will do
        return equal_shares(ceil_div(size, ranks), 1, ranks, rank)

    attention, name = _caller_of(conversion, linear)
    head_dim = getattr(attention, "head_dim", None)
    if name.startswith("v"):
        head_dim = getattr(attention, "v_head_dim", head_dim)
    has_heads = isinstance(head_dim, int) and size % head_dim == 0
    if head_dim and has_heads and (is_by_head or name in _KEYS_AND_VALUES):
        heads = size // head_dim
        if heads % ranks and ranks % heads:
            raise LayoutError(
                f"{conversion.name_of(linear)} has {heads} heads, which can be neither split nor "
                f"copied evenly over tp={ranks}. Choose a tp that divides {heads} or is a multiple "
                "of it."
            )
        if heads < ranks:
            copies = ranks // heads
            head = rank // copies
            if groups := getattr(attention, "num_key_value_groups", None):
                set_groups = partial(_set, name="num_key_value_groups", value=groups // copies)
                conversion.edit(attention, set_groups)
            return [Span(head * head_dim, head_dim, range(head * copies, (head + 1) * copies))]

    share = _share(conversion, conversion.name_of(linear), size // style.parts, "output features")
    return equal_shares(share, style.parts, ranks, rank)


def _set(module: nn.Module, name: str, value: int | None) -> None:
    setattr(module, name, value)


def _require_whole_heads(conversion: Conversion, row: nn.Module, inputs: int) -> None:
    attention, _ = _caller_of(conversion, row)
    sizes = (getattr(attention, name, None) for name in ("v_head_dim", "head_dim", "head_size"))
    head_dim = next((size for size in sizes if isinstance(size, int)), None)
    is_attention = "attention" in type(attention).__name__.lower()
    if is_attention and head_dim and inputs % head_dim == 0:
        _share(conversion, conversion.name_of(attention), inputs // head_dim, "heads")


def _share(conversion: Conversion, name: str, total: int, what: str) -> int:
    ranks = conversion.sizes["tp"]
    if total % ranks:
        raise LayoutError(
            f"{name} has {total} {what}, which tp={ranks} cannot split evenly. Choose a tp that "
            f"divides {total}."
        )
    return total // ranks


def _equal_shard(conversion: Conversion, module: nn.Module, name: str, dim: int) -> ShardSpec:
    shape = getattr(module, name).shape
    label = conversion.name_of(module, name)
    share = _share(conversion, label, shape[dim], f"elements along dimension {dim}")
    ranks, rank = conversion.sizes["tp"], conversion.coordinates.ranks["tp"]
    return cut(shape, dim, equal_shares(share, 1, ranks, rank))


def _plan_parameter(conversion: Conversion, module: nn.Module, name: str, style: str) -> None:
    """Plan a parameter outside any linear layer: a partial gradient, or a value for each head."""
    shape = getattr(module, name).shape
    if style == PARTIAL:
        conversion.shards[module, name] = PlannedShard(whole(shape, partial_grad=True))
    elif style == "colwise" and len(shape) == 1 and not is_plain_linear(module):
        conversion.shards[module, name] = PlannedShard(_equal_shard(conversion, module, name, 0), 0)
    elif style not in WHOLE_STYLES:
        raise LayoutError(
            f"The plan gives the parameter {conversion.name_of(module, name)}, of shape "
            f"{tuple(shape)}, the style {style!r}. Only a vector can be 'colwise'. Pass a plan "
            "that names its nn.Linear, or that leaves out its block."
        )


def _plan_embedding(conversion: Conversion, embedding: Any, by_rows: bool) -> None:
    """Split a table in place, since its class may scale what it looks up."""
    coordinates = conversion.coordinates
    if not by_rows:
        spec = _equal_shard(conversion, embedding, "weight", dim=1)
        conversion.shards[embedding, "weight"] = PlannedShard(spec, split_dim=1)
        conversion.override(embedding, partial(_look_up_columns, coordinates))
        return
    size = len(embedding.weight)
    ranks, rank = coordinates.sizes["tp"], coordinates.ranks["tp"]
    rows = ceil_div(size, ranks)
    spec = cut(embedding.weight.shape, 0, equal_shares(rows, 1, ranks, rank))
    conversion.shards[embedding, "weight"] = PlannedShard(spec, split_dim=0)
    name = conversion.name_of(embedding)
    conversion.override(embedding, partial(_look_up_rows, coordinates, name, size))
    if (padding := embedding.padding_idx) is not None:
        own = padding % rows if padding // rows == rank else None
        conversion.edit(embedding, partial(_set, name="padding_idx", value=own))


def _look_up_rows(
    coordinates: Coordinates, name: str, size: int, _: nn.Module, forward: Forward, input: Any
) -> torch.Tensor:
    group = coordinates.group("tp")
    found = look_up_own_rows(input, forward, size, group, name)
    return reduce_from_tensor_model_parallel_region(found, group)


def _look_up_columns(
    coordinates: Coordinates, _: nn.Module, forward: Forward, input: torch.Tensor
) -> torch.Tensor:
    return gather_from_tensor_model_parallel_region(forward(input), coordinates.group("tp"))


def _plan_latent_projection(conversion: Conversion, projection: nn.Module) -> None:
    """Plan latent attention's joint projection, which stays whole."""
    attention, _ = _caller_of(conversion, projection)
    size = getattr(attention, "qk_rope_head_dim", None)
    if not isinstance(size, int):
        raise LayoutError(
            f"The plan gives {conversion.name_of(projection)} the style {LATENT!r}, which needs "
            f"{conversion.name_of(attention)} to have qk_rope_head_dim. Set that attribute."
        )
    conversion.override(projection, partial(_project_latent, conversion.coordinates, size))


def _project_latent(
    coordinates: Coordinates, size: int, _: nn.Module, forward: Forward, x: torch.Tensor
) -> torch.Tensor:
    return share_rotary_key(forward(x), size, coordinates)


@one_operation
def share_rotary_key(y: torch.Tensor, size: int, coordinates: Coordinates) -> torch.Tensor:
    """Sum the gradient of the last `size` features, which go straight to this rank's heads."""
    latent, key = y.split([y.shape[-1] - size, size], -1)
    key = copy_to_tensor_model_parallel_region(key, coordinates.group("tp"))
    return torch.cat([latent, key], -1)
