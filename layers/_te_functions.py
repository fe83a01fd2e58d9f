"""The small functions that Transformer Engine's programs call, and advice on the names we lack."""

from contextlib import AbstractContextManager, nullcontext

import torch

import fp8
from fp8._casts import capability, has_block_cores, has_fp8_cores
from parallel_state import ArgumentError

_Availability = bool | tuple[bool, str]

NAMES_BY_ADVICE = {
    "Under fp8.autocast(), our layers cast their own operands, which are plain tensors.": """
        DType DelayedScalingRequest Float8BlockQuantizer Float8BlockwiseQTensor
        Float8BlockwiseQTensorStorage Float8CurrentScalingQuantizer Float8Quantizer Float8Tensor
        Float8TensorStorage HybridQuantizedTensor HybridQuantizedTensorStorage HybridQuantizer
        IdentityQuantizer IdentityTensor IdentityTensorStorage MXFP8Quantizer MXFP8Tensor
        MXFP8TensorStorage NVFP4Quantizer NVFP4Tensor NVFP4TensorStorage QuantizedTensor
        QuantizedTensorStorage Quantizer QuantizerRequest QuantizerRole constants prepare_for_saving
        restore_from_func_ctx restore_from_saved
    """,
    "Remove it: our FP8 layers take any number of tokens.": "Fp8Padding Fp8Unpadding",
    "Remove it, and build the layers with tp_comm_overlap=True.": """
        UserBufferQuantizationMode destroy_ub initialize_ub
    """,
    "Use layers.MoE, which routes and permutes the tokens itself.": """
        moe_permute moe_permute_and_pad_with_probs moe_permute_with_probs moe_sort_chunks_by_index
        moe_sort_chunks_by_index_with_probs moe_unpermute
    """,
    "Call parallel_state.manual_seed(), which seeds every shard and mask.": "CudaRNGStatesTracker",
    "Use layers.vocab_parallel_cross_entropy().": "parallel_cross_entropy",
    "Use layers.split_sequence(), whose split is DUAL_CHUNK_SWAP.": "CPLoadBalancingStrategy",
    "Use layers.LayerNormLinear and layers.LayerNormMLP, which are fused.": "ops",
    "Use torch's optimisers, and for Muon layers.WholeTensorOptimizer.": """
        CusolverMpCtx newton_schulz newton_schulz_tp optimizers
    """,
    "Use layers.checkpoint(), or torch.autograd.graph.save_on_cpu().": """
        ManualOffloadSynchronizer get_cpu_offload_context mark_not_offload
    """,
    "Import what you need from layers or fp8 themselves.": """
        attention cpp_extensions fp8 module quantization tensor transformer utils
    """,
    "Run the layers eagerly, or under torch.compile().": "make_graphed_callables",
    "Import it from transformer_engine.pytorch, whose modules can run beside ours.": """
        FusedMLAQUpProjFunction FusedMLAQUpProjRopeQuant GatedDeltaNet2Attention
        GatedDeltaNetAttention GatedDeltaProductAttention KimiDeltaAttention
        deinterleave_glu_tensor interleave_glu_tensor
    """,
    "Load layers.full_state_dict() into Transformer Engine's modules, and export those.": """
        onnx_export
    """,
}


def is_fp8_available(return_reason: bool = False) -> _Availability:
    """False if the current GPU would have to emulate delayed and current scaling, which is slow.

    With no GPU it is true, so that a script takes the same path there as on its cluster.

    Args:
        return_reason: Return a pair, with the reason for a false answer or "".
    """
    return _answer(has_fp8_cores(_device()), "compute capability 8.9 or later", return_reason)


def is_fp8_block_scaling_available(return_reason: bool = False) -> _Availability:
    """As `is_fp8_available`, for `fp8.Float8BlockScaling`, and with its `return_reason`."""
    is_native = has_block_cores(_device(), microscaling=False)
    return _answer(is_native, "Hopper, and CUDA 12.9 or later", return_reason)


def is_mxfp8_available(return_reason: bool = False) -> _Availability:
    """As `is_fp8_available`, for `fp8.MXFP8BlockScaling`, and with its `return_reason`."""
    is_native = has_block_cores(_device(), microscaling=True)
    return _answer(is_native, "compute capability 10 or later", return_reason)


def is_nvfp4_available(return_reason: bool = False) -> _Availability:
    """False, since NVFP4 is not implemented. With `return_reason`, a pair that says so."""
    return (False, "NVFP4 is not implemented.") if return_reason else False


def is_fp8_ue5m3_available(return_reason: bool = False) -> _Availability:
    """As `is_nvfp4_available`, whose scales may have that type, and with its `return_reason`."""
    return is_nvfp4_available(return_reason)


def is_bf16_available(return_reason: bool = False) -> _Availability:
    """As `is_fp8_available`, for bfloat16, and with its `return_reason`."""
    is_native = torch.cuda.is_available() and torch.cuda.is_bf16_supported(False)
    return _answer(is_native, "compute capability 8 or later", return_reason)


def get_device_compute_capability() -> tuple[int, int]:
    """That of the current GPU, or (0, 0) if it is not NVIDIA's or there is none."""
    return capability(_device())


def get_cudnn_version() -> tuple[int, int, int]:
    """The version of torch's cuDNN, or (0, 0, 0) if it has none."""
    version = torch.backends.cudnn.version() or 0
    return version // 10_000, version // 100 % 100, version % 100


def get_default_recipe() -> fp8.Recipe:
    """The recipe of an `fp8.autocast` that names none."""
    return fp8.Float8CurrentScaling()


def quantized_model_init(
    enabled: bool = True, recipe: object = None, preserve_high_precision_init_val: bool = False
) -> AbstractContextManager[None]:
    """A block that does nothing. Parameters in FP8 are not implemented.

    Args:
        enabled: Must be False.
        recipe, preserve_high_precision_init_val: Unused.
    """
    if enabled:
        raise ArgumentError(
            "layers does not implement Transformer Engine's quantized_model_init(enabled=True). "
            "Keep the parameters in high precision: fp8.cache_weights() casts them once a step."
        )
    return nullcontext()


fp8_model_init = quantized_model_init  # its older name


def _device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _answer(is_native: bool, needed: str, return_reason: bool) -> _Availability:
    is_available = is_native or not torch.cuda.is_available()
    if not return_reason:
        return is_available
    return is_available, "" if is_available else f"This GPU would emulate it. It takes {needed}."
