"""Checks of the Transformer Engine keywords that we lack. Each passes if its feature is off."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from parallel_state import ArgumentError
from parallel_state._validation import suggest

# Each turns `tp_comm_overlap` on. TE's `TransformerLayer` heeds the others only with the first.
OVERLAP_FLAGS = (
    "ub_tp_comm_overlap",
    "ub_bulk_dgrad",
    "ub_bulk_wgrad",
    "ub_overlap_ag",
    "ub_overlap_rs",
    "ub_overlap_rs_dgrad",
)
# None, False and zero leave these features off. A layer that implements one never passes it here.
_OFF_BY_DEFAULT = """
    activation_params apply_residual_connection_post_layernorm bf16_backward context_fn dgrad_out
    distribute_saved_activations drop_path_rate fp8_grad fp8_output kv_layer out output_layernorm
    parallel_attention_mlp parameters_split qkv_layer return_layernorm_output
    return_layernorm_output_gathered return_max_logit rotary_pos_interleaved score_mod
    score_mod_bprop score_mod_bprop_tensors score_mod_tensors single_grouped_bias
    single_grouped_weight sm_margin symmetric_ar_type thd_attention_policies use_grouped_tensor
    window_size
"""
_DEFAULTS = {
    **dict.fromkeys(_OFF_BY_DEFAULT.split()),
    "layer_type": "encoder",
    "num_splits": 1,
    "softmax_type": "vanilla",
}
# Keywords that are ignored, since no value changes a result. They prepare or tune TE's or Apex's
# kernels, or matter only beside one of the above.
_HINTS = frozenset(
    {
        "checkpoint",
        "cp_global_ranks",
        "cp_stream",
        "fast_zero_fill",
        "layer_number",
        "max_seqlen_kv",
        "max_seqlen_q",
        "memory_efficient",
        "micro_batch_size",
        "pad_between_seqs",
        "qkv_interleave_dim",
        "save_original_input",
        "seq_length",
        "thd_attention_policy_dispatch",
        "ub_name",
        # `manual_seed` seeds every shard and mask.
        "get_rng_state_tracker",
        "rng_tracker_name",
        # Keywords of TE's `checkpoint`, which a user's wrapper may pass on to a layer.
        "debug",
        "determinism_check",
        "tp_group",
        "use_reentrant",
    }
)


def check_keywords(
    called: Callable[..., object], given: Mapping[str, object], known: Collection[str] = ()
) -> None:
    """Refuse each keyword that is not `known`, unless it is TE's and leaves its feature off.

    Args:
        called: A layer's class, or one of its bound methods.
    """
    for key, value in given.items():
        if key in known or key in _HINTS:
            continue
        if key not in _DEFAULTS:
            parameters = inspect.signature(called).parameters.values()
            own = [one.name for one in parameters if one.kind is not one.VAR_KEYWORD]
            raise ArgumentError(
                f"{_name_of(called)} has no argument {key!r}. See help(layers.{_name_of(called)}) "
                f"for its own. {suggest(key, [*own, *known])}"
            )
        if not _is_default(value, _DEFAULTS[key]):
            shown = f"{key}={value!r}" if isinstance(value, str | float | int | tuple) else key
            raise ArgumentError(
                f"{_name_of(called)} does not implement Transformer Engine's {shown}. If your "
                "model needs it, keep TE's own module in this place. It can run beside ours."
            )


def without_idle_overlaps(options: Any) -> Any:
    """Drop the `ub_` keywords that TE's `TransformerLayer` turns on by default.

    TE ignores them without `ub_tp_comm_overlap`, so alone they turn nothing on.
    """
    return {key: value for key, value in options.items() if key not in OVERLAP_FLAGS[1:]}


def _name_of(called: Any) -> str:
    if isinstance(called, type):
        return called.__name__
    return f"{type(called.__self__).__name__}.{called.__name__}"


def _is_default(value: object, default: object) -> bool:
    if value is None or (isinstance(value, dict | list | tuple) and not value):
        return True
    # A tensor is never a default, and `==` would compare it element by element.
    return isinstance(value, str | float | int) and value == (default or 0)
