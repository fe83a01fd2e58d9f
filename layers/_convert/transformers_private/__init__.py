"""The only code that imports transformers, peft or huggingface_hub, or uses their private names."""

from .folder import (
    ADAPTER_CONFIG_NAME,
    INDEX_NAME,
    TEMPLATE_FILES,
    TOKENIZER_FILES,
    WEIGHTS_NAME,
    PretrainedFolder,
    files_in_index,
    refuse_distributed_checkpoint,
)
from .lora import add_lora, initialize_lora, name_without_adapter
from .models import (
    activate,
    attend_by_torch,
    has_causal_loss,
    has_own_plan,
    is_adapter_wrapper,
    is_stacked_experts,
    is_transposed_linear,
    language_model_in,
    loss_function_of,
    outermost_models,
    remove_hub_kernels,
    set_attention,
    tp_plan_of,
    uses_attention_interface,
    vocabulary_of,
)
from .saving import ExportPlan, size_in_bytes
from .weight_conversions import WeightConversion
from .weights import PretrainedWeights
