"""Dropout that drops what one process would, inside a model's own `nn.Dropout` modules."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from parallel_state._recomputation import replayable

from .._modules import Dropout
from .blocks import Block
from .conversion import Conversion
from .operations import Forward, one_operation
from .tensor_parallel import enclosing_block


def plan_dropout(
    conversion: Conversion, blocks: Mapping[nn.Module, Block], known: Mapping[nn.Module, bool]
) -> None:
    """Plan every `nn.Dropout`. It keeps its class, as tools look for that to change `p`.

    Args:
        known: For some dropouts, whether their input has split features. The others ask their
            block in each call.
    """
    for module in conversion.paths:
        if type(module) is not nn.Dropout or module in conversion.elsewhere:
            continue
        block = (
            Block() if module in known else enclosing_block(conversion, module, blocks) or Block()
        )
        block.has_split_features = known.get(module, False)
        conversion.edit(module, partial(_add_masks, conversion))
        conversion.override(module, partial(_forward, block, module in conversion.on_own_tokens))


def _add_masks(conversion: Conversion, module: Any) -> None:
    name, context = conversion.name_of(module), conversion.coordinates.context
    module.masks = Dropout(module.p, name=name, batch_first=True, context=context)


def _forward(
    block: Block, on_own_tokens: bool, module: Any, forward: Forward, input: torch.Tensor
) -> torch.Tensor:
    if not (module.training and module.p) or input.dim() < 2:
        return forward(input)
    is_split = _has_split_features(block)
    # Attention weights are [batch, heads, queries, keys], with the heads in a sequence's place.
    splits_heads = is_split and input.dim() == 4
    masks: Dropout = module.masks.train()
    masks.p = module.p
    masks.sequence_parallel = on_own_tokens or splits_heads
    masks.split_features = is_split and not splits_heads
    dropped = _drop(input, masks)
    return input.copy_(dropped) if module.inplace else dropped


def _has_split_features(block: Block) -> bool:
    """A recomputation may begin after the column-parallel layer, and so asks its first run."""
    if torch.compiler.is_compiling():
        return block.has_split_features
    return replayable(block, lambda: block.has_split_features, matters=False)[0]


@one_operation
def _drop(x: torch.Tensor, masks: Dropout) -> torch.Tensor:
    return masks.forward(x).contiguous()  # as torch's is, which models go on to `view`
