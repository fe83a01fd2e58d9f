"""`parallelize`: the order in which the parts of a conversion are planned."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import TypeVar

from torch import nn

from parallel_state import ArgumentError, LayoutError, ParallelContext, _torch_private
from parallel_state._groups import Coordinates
from parallel_state._log import logger
from parallel_state._sharding import is_dtensor

from . import transformers_private
from .adapters import adapter_layers, restyle_adapters
from .attention import CurrentSequences, plan_attention
from .context_parallel import plan_context_parallel
from .conversion import Conversion, is_container
from .dropout import plan_dropout
from .experts import plan_experts, router_layers, unstyle_experts
from .first_call import FirstCallCheck
from .fused import find_gated_mlps, plan_fusions
from .language_model import plan_language_model, plan_whole_tensor_methods, style_vocabulary
from .marks import is_converted, mark
from .plan import PARTIAL, read_plan
from .sequence_parallel import plan_sequence_parallel
from .stages import plan_stages
from .tensor_parallel import plan_tensor_parallel

_M = TypeVar("_M", bound=nn.Module)


def parallelize(
    model: _M,
    plan: Mapping[str, str] | None = None,
    *,
    sequence_parallel: bool = False,
    context: ParallelContext | None = None,
) -> _M:
    """Split a model of transformers', or any other, over the layout, in place.

    The model keeps its class, its parameters' names and its `forward`, and takes whole sequences
    of [batch, sequence]. Its linear layers can then run in FP8. Every rank passes the same model,
    which may be on the meta device. Transformers' kernels from the Hub are turned off, even if
    the model is then refused. A refusal changes nothing else.

    The first training pass is checked for operations that the layout would make wrong.
    `parallel_state.allow("conversion")` turns that check off.

    Example:
        model = layers.parallelize(model, {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"})
        model = layers.data_parallel(model)

    Args:
        model: The whole model, with any of peft's adapters, and before `data_parallel`.
        plan: The style of each module that tensor parallelism splits, by its path, in which `*`
            is any number. The styles are those of transformers' `tp_plan`. It replaces the
            model's own plan, which is the default.
        sequence_parallel: Between attention and the MLP, each tensor-parallel rank holds its part
            of the sequence. From the second call on, a hook on the last linear layer of either
            sees only that part.
        context: The `ParallelContext`; by default the current one.

    Returns:
        `model`. Under a pipeline it is this rank's stage, for `Pipeline` to run.
    """
    coordinates = Coordinates(context)
    _check_model(model, coordinates)
    models = transformers_private.outermost_models(model)
    for one in models:
        transformers_private.remove_hub_kernels(one)
    conversion = Conversion(model, coordinates)
    sizes = conversion.sizes
    sequence_parallel = sequence_parallel and sizes["tp"] > 1

    styles = read_plan(conversion, plan)
    for one in models:
        style_vocabulary(conversion, one, styles)
    unstyle_experts(conversion, styles)
    adapter_dropouts = restyle_adapters(conversion, styles)
    mlps = find_gated_mlps(conversion, styles)
    heads = filter(None, (transformers_private.vocabulary_of(one)[1] for one in models))
    without_fp8 = {module for head in heads for module in head.modules()}
    without_fp8.update(adapter_layers(conversion))

    # Each override of a module's `forward` encloses those that were planned before it.
    plan_stage_ends = plan_stages(conversion) if sizes["pp"] > 1 else None
    blocks = plan_sequence_parallel(conversion, styles, mlps) if sequence_parallel else {}
    plan_tensor_parallel(conversion, styles, blocks, without_fp8, set(router_layers(conversion)))
    plan_fusions(conversion, mlps, blocks)
    plan_experts(conversion)
    plan_dropout(conversion, blocks, adapter_dropouts)
    sequences = CurrentSequences()
    if sizes["cp"] > 1:
        plan_context_parallel(conversion, sequences)
    for one in models:
        plan_attention(conversion, one, sequences)
        plan_language_model(conversion, one, sequence_parallel)
    plan_whole_tensor_methods(conversion)
    if plan_stage_ends is not None:
        plan_stage_ends()
    if sizes["tp"] * sizes["cp"] > 1:
        check = FirstCallCheck(
            splits_tokens=sequence_parallel or sizes["cp"] > 1,
            # Without that style, any partial parameter is the user's, and so is its splitting.
            has_whole_output=PARTIAL in styles.values() and not sequence_parallel,
        )
        conversion.override(model, check.forward)
    _plan_marks(conversion)

    conversion.apply()
    counts = ", ".join(f"{count} {style}" for style, count in Counter(styles.values()).items())
    logger.info(
        "Converted %s. Styles: %s. Fused MLPs: %d.",
        type(model).__name__,
        counts or "none",
        len(mlps),
    )
    return model


def _plan_marks(conversion: Conversion) -> None:
    conversion.edit(conversion.model, partial(mark, kind="root"))
    tied = {module for module, _ in conversion.ties}
    for layer in conversion.stack or ():
        inside = list(layer.modules())
        is_called = not is_container(layer) and layer not in conversion.elsewhere
        if is_called and len(inside) > 1 and tied.isdisjoint(inside):
            conversion.edit(layer, partial(mark, kind="unit"))


def _check_model(model: nn.Module, coordinates: Coordinates) -> None:
    if not isinstance(model, nn.Module) or isinstance(model, nn.Linear):
        raise ArgumentError(
            f"parallelize() got a {type(model).__name__}, which it cannot change in place. Pass "
            "the nn.Module that holds the layers."
        )
    if any(map(is_converted, model.modules())):
        raise ArgumentError(
            f"{type(model).__name__} has been parallelized already. Convert the whole model once."
        )
    is_wrapped = any(_torch_private.unwrapped(module) is not module for module in model.modules())
    if is_wrapped or any(map(is_dtensor, model.parameters())):
        raise ArgumentError(
            f"{type(model).__name__} is wrapped or sharded already, as by DDP, FSDP2, "
            "torch.compile or transformers' own tp_plan. Call parallelize() first."
        )
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ArgumentError(f"{type(model).__name__} has lazy layers. Run it once first.")
    if coordinates.context is not None and (coordinates.context.layout.vpp or 1) > 1:
        raise LayoutError(
            f"vpp={coordinates.context.layout.vpp} needs several chunks on each rank, but a "
            "converted model is one. Leave out virtual_pipeline_model_parallel_size."
        )
