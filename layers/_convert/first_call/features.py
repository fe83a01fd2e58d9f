"""Following split features from a column-parallel layer to a row-parallel one."""

from collections.abc import Callable
from typing import NamedTuple, NoReturn

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ..._modules import has_partial_sum_hook
from ..blocks import scatter_sequence
from ..linear import ConvertedLinear, apply_linear
from ..plan import PARTIAL, pattern_of
from .torch_call import TorchCall

_PRODUCTS = ("matmul", "bmm", "einsum")


class _SplitValue(NamedTuple):
    """A result of `column`. If `by_features`, its last dimension is still the split one."""

    column: str
    by_features: bool


class SplitFeatures:
    """Refuses what would give a parameter a part or a multiple of its gradient.

    Args:
        refuse: Raises, given what the running module does wrong.
    """

    def __init__(self, model: nn.Module, refuse: Callable[[str], NoReturn]) -> None:
        self._model = model
        self._refuse = refuse
        self._linears = [one for one in model.modules() if isinstance(one, ConvertedLinear)]
        self._split = WeakIdKeyDictionary()  # of `_SplitValue`
        # For a replicated tensor, a parameter that it comes from. The gradient of one in `_whole`
        # must be complete on each rank. That of one in `_partial` is summed over the ranks.
        self._whole = WeakIdKeyDictionary()
        self._partial = WeakIdKeyDictionary()

    def column_behind(self, tensors: list[torch.Tensor]) -> str | None:
        """The layer that has split the first of `tensors` that is split."""
        return next((self._split[x].column for x in tensors if x in self._split), None)

    def follow(self, call: TorchCall, outputs: list[torch.Tensor]) -> None:
        if call.function is apply_linear:
            self._follow_linear(call.args[0], call.args[1], outputs[0])
            return
        if call.function is scatter_sequence:
            self.refuse_partial(call.inputs)
        if any(y.requires_grad and not y.is_leaf for y in outputs) and call.name != "embedding":
            self._refuse_weights(call)
        split = self._split.get(call.inputs[0]) if call.inputs[0].requires_grad else None
        if split is not None and split.by_features and (call.is_across(-1) or _unpacks(call)):
            self._refuse(
                f"calls {call.name}() across the output features of {split.column}, of which this "
                "rank has only a part. Give that layer the style 'packed_colwise' if it is a gate "
                "and a value, or else 'colwise_gather_output', and the next 'rowwise_split_input'. "
                "Give a head 'replicate'."
            )
        self._pass_on(call.inputs, outputs, is_product=call.name in _PRODUCTS)

    def refuse_partial(self, tensors: list[torch.Tensor]) -> None:
        """Refuse a partial parameter behind any of `tensors`, whose gradients will be complete."""
        if (parameter := self._partial_behind(tensors)) is not None:
            self._refuse(
                f"uses {self._name_of(parameter)} alike on all tensor-parallel ranks, so the style "
                f"{PARTIAL!r} would multiply its gradient. Keep that for parameters between a "
                "'colwise' layer and a 'rowwise' one."
            )

    def _follow_linear(self, layer: ConvertedLinear, x: torch.Tensor, y: torch.Tensor) -> None:
        if layer.parallel_mode is None:
            is_partial = layer.shard_specs["weight"].partial_grad
            self._pass_on([x, *(() if is_partial else layer.parameters())], [y], is_product=True)
            if is_partial and x not in self._split:
                self._partial[y] = layer.weight
            return
        if layer.parallel_mode == "column" or layer.style.is_whole_outside:
            self.refuse_partial([x])
        if layer.parallel_mode == "column" and not layer.gathers_output:
            self._split[y] = _SplitValue(layer.name, by_features=layer.style.parts == 1)
        elif y.requires_grad:
            self._whole[y] = layer.weight

    def _pass_on(
        self, inputs: list[torch.Tensor], outputs: list[torch.Tensor], is_product: bool
    ) -> None:
        split = next((x for x in inputs if x in self._split), None)
        whole = self._whole_behind([x for x in inputs if x not in self._split])
        partial = self._partial_behind(inputs)
        for y in outputs:
            if split is None:
                for results, parameter in ((self._whole, whole), (self._partial, partial)):
                    if parameter is not None and y.requires_grad and not y.is_leaf:
                        results[y] = parameter
                continue
            column, by_features = self._split[split]
            if whole is not None and y.requires_grad:
                self._refuse_whole(whole, column)
            keeps_features = y.dim() <= 3 and y.shape[-1:] == split.shape[-1:] and not is_product
            self._split[y] = _SplitValue(column, by_features and keeps_features)

    def _whole_behind(self, tensors: list[torch.Tensor]) -> torch.Tensor | None:
        for x in tensors:
            is_summed = has_partial_sum_hook(x) or getattr(x, "tensor_model_parallel", False)
            if isinstance(x, nn.Parameter) and x.requires_grad and not is_summed:
                return x
            if x in self._whole:
                return self._whole[x]
        return None

    def _partial_behind(self, tensors: list[torch.Tensor]) -> torch.Tensor | None:
        found = (x if has_partial_sum_hook(x) else self._partial.get(x) for x in tensors)
        return next((one for one in found if one is not None and one.requires_grad), None)

    def _refuse_whole(self, parameter: torch.Tensor, column: str) -> None:
        name = self._name_of(parameter)
        key = pattern_of(name.removesuffix(".weight"))
        self._refuse(
            f"combines this rank's part of the output of {column} with {name}, or with a result "
            "of it, which all tensor-parallel ranks have whole. Each would get only a part of its "
            f"gradient. If it is used nowhere else, add {key!r}: {PARTIAL!r} to the plan. "
            "Otherwise leave the block out of the plan."
        )

    def _refuse_weights(self, call: TorchCall) -> None:
        """Refuse a use of a linear layer's weight that goes round the layer's collectives."""
        for x in call.inputs:
            for layer in self._linears if isinstance(x, nn.Parameter) and x.dim() == 2 else ():
                is_local = not (layer.parallel_mode or layer.shard_specs["weight"].partial_grad)
                if not is_local and layer.weight is x:
                    self._refuse(
                        f"computes with {layer.name}.weight, but the ranks' parts of it, or of its "
                        "gradient, are joined only if the layer is called. Call it, or give it the "
                        "style 'replicate' and pass sequence_parallel=False."
                    )

    def _name_of(self, parameter: torch.Tensor) -> str:
        names = (name for name, one in self._model.named_parameters() if one is parameter)
        return next(names, "a parameter of an earlier layer")


def _unpacks(call: TorchCall) -> bool:
    """Whether it views joint queries, keys and values as [batch, sequence, 3, heads, size]."""
    shape = call.args[1] if len(call.args) == 2 else call.args[1:]
    is_view = call.name in ("view", "reshape") and isinstance(shape, tuple | list)
    return is_view and len(shape) == 5 and shape[2] in (2, 3) and -1 in shape[3:]
