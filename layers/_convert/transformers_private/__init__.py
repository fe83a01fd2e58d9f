"""The only code that imports transformers, peft or huggingface_hub, or uses their private names."""

from .adapters import add_lora, initialize_lora, name_without_adapter
from .conversions import Conversion
from .folder import (
    ADAPTER_CONFIG_NAME,
    INDEX_NAME,
    TOKENIZER_FILES,
    WEIGHTS_NAME,
    PretrainedFolder,
    files_in_index,
)
from .saving import ExportPlan, size_in_bytes
from .weights import PretrainedWeights
