"""peft's LoRA layers: the style of a wrapped layer passes to the layers inside its wrapper."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from parallel_state import LayoutError

from .conversion import Conversion
from .plan import LINEAR_STYLES, Styles
from .transformers_private import is_adapter_wrapper


def adapter_layers(conversion: Conversion) -> Iterator[nn.Module]:
    """The two small linear layers of every adapter. FP8 would gain nothing on them."""
    for wrapper in filter(is_adapter_wrapper, conversion.paths):
        yield from getattr(wrapper, "lora_A", {}).values()
        yield from getattr(wrapper, "lora_B", {}).values()


def restyle_adapters(conversion: Conversion, styles: Styles) -> dict[nn.Module, bool]:
    """Give each wrapper's style to its base layer, and to the adapter's layer on the split side.

    Returns:
        For each of these adapters' dropouts, whether its input has split features.
    """
    dropouts = {}
    wrappers: list[Any] = list(filter(is_adapter_wrapper, conversion.paths))
    for wrapper in wrappers:
        style = LINEAR_STYLES.get(styles.get(wrapper, ""))
        for dropout in getattr(wrapper, "lora_dropout", {}).values():
            dropouts[dropout] = bool(style and style.mode == "row" and not style.is_whole_outside)
        if style is None or conversion.sizes["tp"] == 1:
            continue
        if not hasattr(wrapper, "lora_A") or getattr(wrapper, "lora_variant", None):
            raise LayoutError(
                f"{conversion.name_of(wrapper)} has an adapter other than plain LoRA, such as "
                "DoRA, which cannot be split. Use plain LoRA, or tp=1."
            )
        side = wrapper.lora_B if style.mode == "column" else wrapper.lora_A
        styles |= dict.fromkeys([wrapper.base_layer, *side.values()], styles.pop(wrapper))
    return dropouts
