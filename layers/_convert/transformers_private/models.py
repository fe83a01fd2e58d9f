"""The insides of transformers' models: plans, losses, and the attention and experts interfaces."""

import copy
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .extra import import_extra


def outermost_models(root: nn.Module) -> list[nn.Module]:
    """Transformers' models in `root`, without those inside another."""
    if "transformers.modeling_utils" not in sys.modules:  # spare other models the slow import
        return []
    from transformers import PreTrainedModel

    if isinstance(root, PreTrainedModel):
        import_extra("transformers")  # which refuses an old release
        return [root]
    found = (model for child in root.children() for model in outermost_models(child))
    return list(dict.fromkeys(found))


def language_model_in(root: Any) -> nn.Module | None:
    """`root` if it is one of transformers' models, or the one that peft has given adapters."""
    if hasattr(type(root), "get_base_model") and not root.active_peft_config.is_prompt_learning:
        root = root.get_base_model()
    return root if outermost_models(root) == [root] else None


def remove_hub_kernels(model: Any) -> None:
    """Undo transformers' default, by which `train()` and `eval()` set modules' `forward` anew."""
    if model.use_kernels:
        model.reset_kernels()


def tp_plan_of(model: Any) -> dict[str, str]:
    return dict(getattr(model, "tp_plan", None) or {})


def has_own_plan(model: Any) -> bool:
    """Whether the model's family has a plan. Most without one still give their head a style."""
    embedding, head = vocabulary_of(model)
    ends = {path for path, module in model.named_modules() if module in (embedding, head)}
    return bool(
        model.config.get_text_config().base_model_tp_plan or tp_plan_of(model).keys() - ends
    )


def vocabulary_of(model: Any) -> tuple[nn.Module | None, nn.Module | None]:
    """The model's table of words and its head, where it has them."""
    try:
        return model.get_input_embeddings(), model.get_output_embeddings()
    except NotImplementedError:  # as for a model of images
        return None, None


def has_causal_loss(model: Any) -> bool:
    """Whether `forward` gets its loss from transformers' cross entropy of the next token."""
    from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

    default = LOSS_MAPPING.get(model.loss_type, ForCausalLMLoss)
    is_causal = (loss_function_of(model) or default) is ForCausalLMLoss
    return is_causal and vocabulary_of(model)[1] is not None and _reads(model, "loss_function")


def loss_function_of(model: nn.Module) -> object:
    """The function that has been assigned to the model's `loss_function`, or None."""
    return vars(model).get("_loss_function")


def uses_attention_interface(module: nn.Module) -> bool:
    return _reads(module, "ALL_ATTENTION_FUNCTIONS")


def _reads(module: nn.Module, name: str) -> bool:
    """Whether the `forward` of the module's class reads a global or an attribute of that name."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and name in code.co_names


def set_attention(
    model: Any, name: str, attend: Callable[..., object], make_mask: Callable[..., object] | None
) -> None:
    """Have the model call these two. With no `make_mask`, it gets the masks of torch's kernel."""
    from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
    from transformers.masking_utils import sdpa_mask

    AttentionInterface.register(name, attend)
    AttentionMaskInterface.register(name, make_mask or sdpa_mask)
    # The choice is stored in the configuration, which another model may share.
    copies: dict[int, Any] = {}
    for module in model.modules():
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            module.config = copy.deepcopy(config, copies)
    for module in filter(uses_attention_interface, model.modules()):
        module.config._attn_implementation = name
    model.config._attn_implementation = name


def attend_by_torch(*args: Any, **kwargs: Any) -> tuple[torch.Tensor, None]:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    return sdpa_attention_forward(*args, **kwargs)


def is_adapter_wrapper(module: nn.Module) -> bool:
    """Whether `module` is one of peft's, which holds an original layer and its adapters."""
    return hasattr(module, "base_layer")


def is_transposed_linear(module: nn.Module) -> bool:
    """Whether `module` is GPT-2's kind of linear layer, whose weight is [inputs, outputs]."""
    kind = type(module)
    return (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")


def is_stacked_experts(module: nn.Module) -> bool:
    """Whether the module's class is decorated with `use_experts_implementation`."""
    return "is_concatenated" in vars(module) and "has_gate" in vars(module)


def activate(stack: Any, x: torch.Tensor) -> torch.Tensor:
    """Apply the gate or activation that comes between the two products of stacked experts."""
    return stack._apply_gate(x) if stack.has_gate else stack.act_fn(x)
