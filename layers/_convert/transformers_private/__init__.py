"""The only code that imports transformers, which is optional, or that uses its private names."""

from .models import (
    activate,
    attend_by_torch,
    has_causal_loss,
    has_own_plan,
    is_stacked_experts,
    language_model_in,
    loss_function_of,
    outermost_models,
    set_attention,
    tp_plan_of,
    uses_attention_interface,
    vocabulary_of,
)
