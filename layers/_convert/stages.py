"""Pipeline stages: each rank keeps its run of the layers, and all run the model's own `forward`.

That still makes the masks, the rotary angles and each layer's arguments. The earlier stages'
modules give placeholders, except that the last of their layers gives what the stage received. The
first layer of the next stage ends the pass. A stage sends on its last layer's whole output, and
the model's input.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from parallel_state import LayoutError, StateError, _torch_private
from parallel_state._allow import how_to_allow, is_allowed

from .._modules import override, tie_buffers
from . import transformers_private
from .conversion import Conversion, is_container, own_parameters
from .operations import Forward, with_output


def plan_stages(conversion: Conversion) -> Callable[[], None]:
    """Give each module to a stage, and plan to empty those of the other stages.

    Returns:
        A function that plans the overrides which must enclose all others.
    """
    layers = conversion.require_stack("A pipeline")
    stages, stage = conversion.sizes["pp"], conversion.coordinates.ranks["pp"]
    if len(layers) < stages:
        raise LayoutError(
            f"{conversion.name_of(conversion.parents[layers[0]])} has {len(layers)} layers, which "
            f"cannot fill pp={stages} stages. Use a smaller pp."
        )
    start, stop = (len(layers) * edge // stages for edge in (stage, stage + 1))
    own = PipelineStage(is_first=stage == 0)
    for number, layer in enumerate(layers):
        if not start <= number < stop:
            conversion.elsewhere.update(layer.modules())
            forward = (
                own.end if number >= stop else own.receive if number == start - 1 else own.skip
            )
            conversion.edit(layer, partial(_empty, partial(forward, conversion.name_of(layer))))

    for module, is_early in _modules_outside(conversion, layers).items():
        names = [name for name, _ in own_parameters(module)]
        if not names or is_container(module) or next(module.children(), None) is not None:
            # It may use its own tensors on any stage, so all hold them.
            for name in names:
                conversion.ties.setdefault((module, name), conversion.name_of(module, name))
            if module in conversion.paths:
                conversion.edit(module, tie_buffers)
        elif stage != (0 if is_early else stages - 1):
            conversion.elsewhere.add(module)
            forward = partial(own.infer_shape, conversion.name_of(module), _on_meta(module))
            conversion.edit(module, partial(_empty, forward))
    return partial(_plan_run, conversion, own, layers[stop - 1])


def _plan_run(conversion: Conversion, stage: "PipelineStage", last_layer: nn.Module) -> None:
    conversion.override(last_layer, stage.keep_result)
    conversion.override(conversion.model, stage.run)


def _modules_outside(conversion: Conversion, layers: list[nn.Module]) -> dict[nn.Module, bool]:
    """The modules outside the layers, and whether each runs before those."""
    in_layers = {module for layer in layers for module in layer.modules()}
    models = transformers_private.outermost_models(conversion.model)
    heads = [transformers_private.vocabulary_of(model)[1] for model in models]
    in_heads = {module for head in heads if head is not None for module in head.modules()}
    found = {}
    is_early = True
    for module in conversion.model.modules():
        is_early = is_early and module not in in_layers
        if module not in in_layers:
            found[module] = isinstance(module, nn.Embedding) or (
                is_early and module not in in_heads
            )
    return found


def _on_meta(module: nn.Module) -> nn.Module:
    """A copy of `module` without memory, in float32."""
    tensors = [*module.parameters(), *module.buffers()]
    memo = {id(one): _like_on_meta(one) for one in tensors}
    return copy.deepcopy(module, memo).eval()


def _like_on_meta(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    dtype = torch.float32 if value.is_floating_point() else value.dtype
    return torch.empty(value.shape, dtype=dtype, device="meta")


def _empty(forward: Forward, module: nn.Module) -> None:
    """Drop another stage's tensors. An empty buffer stays, as models read dtypes and devices."""
    for part in module.modules():
        for name, tensor in list(_torch_private.tensors_of(part).items()):
            if tensor is not None:
                delattr(part, name)
                part.register_buffer(name, tensor.detach().new_empty(0), persistent=False)
    override(module, "forward", forward)


class _EndOfStage(StateError):
    """Leaves the model's `forward` where the next stage begins."""


class PipelineStage:
    """The state of one stage's forward pass, and the overrides of `forward` that use it."""

    def __init__(self, is_first: bool) -> None:
        self._is_first = is_first
        self._is_running = False
        self._has_trained = False
        self._received: Any = None
        self._result: Any = None

    def run(self, model: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """The whole model's `forward`. Returns its output, or else what the next stage takes."""
        given, *others = args or [None]
        if given is None or not (self._is_first or (type(given) is tuple and len(given) == 2)):
            raise StateError(
                "This model is one stage of a pipeline, and cannot be called on its own. Run it "
                "with layers.Pipeline, and pass its first argument as the inputs."
            )
        self._received, x = (None, given) if self._is_first else given
        self._is_running = True
        try:
            return forward(x, *others, **kwargs)
        except _EndOfStage:
            if torch.is_grad_enabled() and not self._has_trained:
                _refuse_kept_losses(model)
                self._has_trained = model.training
            return self._result, x
        except (KeyError, StopIteration) as error:
            if self._is_first:
                raise
            raise LayoutError(
                f"This pipeline stage failed with {error!r}. It may look for what the modules of "
                "another stage have, such as keys and values that layers share. A stage gets only "
                "the output of the layer before its first, so such a model needs pp=1."
            ) from error
        finally:
            self._is_running = False
            self._received = self._result = None

    def keep_result(self, _: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        result = forward(*args, **kwargs)
        if self._is_running:  # and not in a recomputation
            self._result = result
        return result

    def end(self, name: str, /, *_: Any, **__: Any) -> None:
        raise _EndOfStage(
            f"{name} is on a later pipeline stage. Run the model with layers.Pipeline."
        )

    def receive(self, name: str, /, *_: Any, **__: Any) -> Any:
        received, self._received = self._require_received(name), None
        return received

    def skip(self, name: str, /, *_: Any, **__: Any) -> Any:
        return with_output(partial(_placeholder, name), self._require_received(name))

    def infer_shape(
        self,
        name: str,
        on_meta: nn.Module,
        _module: nn.Module,
        _: Forward,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """A placeholder in the shape that the module would give, for the layers to ignore."""
        if self._received is None:
            raise _used_elsewhere(name)
        keywords = {key: _like_on_meta(value) for key, value in kwargs.items()}
        with torch.no_grad():
            shaped = on_meta.forward(*map(_like_on_meta, args), **keywords)
        like, *_others = _torch_private.tensors_within(self._received)
        return with_output(lambda x: _placeholder(name, like, x.shape).clone(), shaped)

    def _require_received(self, name: str) -> Any:
        if self._received is None:
            raise StateError(
                f"{name} is on an earlier pipeline stage, which has sent no result for this call. "
                "Run the model with layers.Pipeline. One that runs its layers twice needs pp=1."
            )
        return self._received


def _placeholder(name: str, like: torch.Tensor, shape: torch.Size | None = None) -> torch.Tensor:
    missing = _FromOtherStage.apply(like.detach().new_empty(()).requires_grad_(), name)
    return missing.expand(like.shape if shape is None else shape)


class _FromOtherStage(torch.autograd.Function):
    """NaN in place of a result of another stage. A gradient reaches it only if it was used."""

    @staticmethod
    def forward(ctx: _torch_private.AutogradContext, x: torch.Tensor, name: str) -> torch.Tensor:
        ctx.name = name
        return torch.full_like(x, torch.nan)

    @staticmethod
    def backward(ctx: _torch_private.AutogradContext, _: torch.Tensor) -> None:
        raise _used_elsewhere(ctx.name)


def _used_elsewhere(name: str) -> LayoutError:
    return LayoutError(
        f"This pipeline stage uses the output of {name}, which is on another one. A stage gets "
        "only the output of the layer before its first. Register the modules in the order in which "
        "they run, or use pp=1."
    )


def _refuse_kept_losses(model: nn.Module) -> None:
    """Refuse a loss that a module keeps as an attribute, where the last stage cannot add it."""
    for path, module in () if is_allowed("conversion") else model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, torch.Tensor) and value.numel() == 1 and value.grad_fn is not None:
                raise LayoutError(
                    f"{path}.{name} looks like an auxiliary loss, but only the last pipeline stage "
                    "computes the loss. Use pp=1, or detach it if it is only logged. "
                    f"{how_to_allow('conversion')}"
                )
