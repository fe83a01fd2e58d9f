"""Sequence parallelism: from the first layer to the last, each rank holds its part of the tokens.

A layer's norms and residual sums work on that part. So do mixtures of experts and fused MLPs,
which treat each token alone. Any other child with a matrix is given the whole sequence.
"""

from collections.abc import Container
from functools import partial
from typing import Any

from torch import nn

from parallel_state import LayoutError

from .._modules import Layer, override
from . import transformers_private
from .blocks import Block, GatheredBlock, SequenceSplit
from .conversion import Conversion
from .operations import Forward, with_input, with_output
from .plan import LINEAR_STYLES, Styles
from .tensor_parallel import is_plain_linear


def plan_sequence_parallel(
    conversion: Conversion, styles: Styles, mlps: Container[nn.Module]
) -> dict[nn.Module, Block]:
    """Find the modules that see only this rank's tokens, and return the blocks that gather."""
    sequence = SequenceSplit(conversion.coordinates)
    layers = conversion.require_stack("Sequence parallelism")
    split = {module for module, style in styles.items() if style in LINEAR_STYLES}
    blocks: dict[nn.Module, Block] = {}

    def place(module: nn.Module, is_by_token: bool) -> None:
        """Place a module whose input is this rank's tokens. `is_by_token`: it mixes no tokens."""
        inside = list(module.modules())
        has_matrix = any(parameter.dim() > 1 for parameter in module.parameters())
        is_mixture = any(map(transformers_private.is_stacked_experts, module.children()))
        if not has_matrix or ((is_by_token or module in mlps) and split.isdisjoint(inside)):
            conversion.on_own_tokens.update(inside)
        elif is_mixture or isinstance(module, nn.ModuleList | nn.ModuleDict):
            conversion.on_own_tokens.add(module)
            for child in module.children():
                place(child, is_by_token or is_mixture)
        else:
            _require_block(conversion, module)
            blocks[module] = block = GatheredBlock(conversion.name_of(module), sequence)
            conversion.override(module, block.forward)

    for layer in layers:
        _require_layer(conversion, layer)
        conversion.on_own_tokens.add(layer)
        for child in layer.children():
            place(child, is_by_token=False)
    first, last = layers[0], layers[-1]
    scatters = first not in conversion.elsewhere
    conversion.edit(first, partial(_override_first, sequence, scatters))
    conversion.override(last, partial(_last_layer, sequence))
    return blocks


def _require_layer(conversion: Conversion, layer: nn.Module) -> None:
    has_matrix = any(parameter.dim() > 1 for parameter in layer.parameters(recurse=False))
    if has_matrix or any(isinstance(module, Layer) for module in layer.modules()):
        raise LayoutError(
            f"{conversion.name_of(layer)} is a {type(layer).__name__} with a matrix of its own or "
            "one of this library's layers, but sequence parallelism splits layers that are made of "
            "torch's norms and blocks. Pass sequence_parallel=False."
        )


def _require_block(conversion: Conversion, module: nn.Module) -> None:
    """Refuse a linear layer outside a block. Its caller may mix tokens, or read their number."""
    is_linear = isinstance(module, nn.Linear | nn.Conv1d) or is_plain_linear(module)
    is_wrapper = transformers_private.is_adapter_wrapper(module)
    if is_linear or is_wrapper or transformers_private.is_stacked_experts(module):
        raise LayoutError(
            f"{conversion.name_of(module)} is a {type(module).__name__} that its layer calls "
            "directly. Sequence parallelism needs attention and the MLP to be modules of their "
            "own, whose input it can gather. Move it into one, or pass sequence_parallel=False."
        )


def _override_first(sequence: SequenceSplit, scatters: bool, layer: nn.Module) -> None:
    """Override the first layer on every stage. A later one has to learn the length there too."""
    override(layer, "forward", partial(_first_layer, sequence, scatters))


def _first_layer(
    sequence: SequenceSplit,
    scatters: bool,
    _: nn.Module,
    forward: Forward,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    args, kwargs = with_input(sequence.note_length, args, kwargs)
    if scatters:
        args, kwargs = with_input(sequence.scatter, args, kwargs)
    return forward(*args, **kwargs)


def _last_layer(
    sequence: SequenceSplit, _: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any
) -> Any:
    gather = partial(sequence.gather, sums_gradient=False)
    return with_output(gather, forward(*args, **kwargs))
