"""The check of a converted model's first training pass, for faults that only its code can show.

The audit would see some of them later, as gradients that differ, but not their cause. Others are
the same on every rank. So the first pass runs under a `TorchFunctionMode`, which follows the
tensors that have split features from a column-parallel layer to a row-parallel one.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from parallel_state import LayoutError, _torch_private
from parallel_state._allow import how_to_allow, is_allowed

from .._modules import has_partial_sum_hook
from .language_model import summed_loss
from .linear import ConvertedLinear, apply_linear
from .operations import Forward
from .plan import PARTIAL, pattern_of
from .tensor_parallel import share_rotary_key

_CHECK = "conversion"
# These take only the dtype or the shape of any further tensor, and the others of all.
_OF_FIRST_ARGUMENT = {"to", "type_as", "view_as", "expand_as", "reshape_as"}
_OF_NO_ARGUMENT = ("new_", "empty_like", "zeros_like", "ones_like", "full_like")
# Operations across a dimension: where `dim` is among their arguments, and its default.
_REDUCTIONS = ("sum", "mean", "var", "std", "amax", "softmax", "log_softmax", "logsumexp")
_ACROSS = dict.fromkeys((*_REDUCTIONS, "glu"), (1, -1)) | {"chunk": (2, 0), "normalize": (2, 1)}
_ACROSS |= dict.fromkeys(("norm", "linalg_norm", "linalg_vector_norm"), (2, -1))
_ALWAYS_ACROSS = {"layer_norm", "rms_norm"}
_PRODUCTS = {"matmul", "bmm", "einsum"}
_DROPOUTS = {"dropout", "dropout_", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"}
_DRAWS = {
    "uniform_",
    "normal_",
    "bernoulli",
    "bernoulli_",
    "rand_like",
    "randn_like",
    "gumbel_softmax",
}


class FirstCallCheck:
    """Runs a model's first training pass under the check.

    Args:
        splits_tokens: Ranks that draw the same random numbers have different tokens.
    """

    def __init__(self, splits_tokens: bool) -> None:
        self._splits_tokens = splits_tokens
        self._has_passed = False

    def forward(self, model: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if self._has_passed or torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        # To run compiled code eagerly for one pass would not match a later recomputation.
        if is_allowed(_CHECK) or any(map(_torch_private.is_compiled, model.modules())):
            return forward(*args, **kwargs)
        with _FollowingSplits(model, self._splits_tokens):
            output = forward(*args, **kwargs)
        self._has_passed = model.training  # dropout shows only then
        return output


class _SplitValue(NamedTuple):
    """A result of `column`. If `by_features`, its last dimension is still the split one."""

    column: str
    by_features: bool


class _FollowingSplits(TorchFunctionMode):
    def __init__(self, model: nn.Module, splits_tokens: bool) -> None:
        super().__init__()
        self._model = model
        self._splits_tokens = splits_tokens
        self._split = WeakIdKeyDictionary()  # of `_SplitValue`
        # For a replicated tensor, a parameter whose gradient needs the tensor's to be complete.
        self._sources = WeakIdKeyDictionary()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if torch.compiler.is_compiling() or func in (summed_loss, share_rotary_key):
            return result
        name = getattr(func, "__name__", "")
        inputs = _torch_private.tensors_within([args, kwargs])
        self._check_random(name, inputs, args, kwargs)
        # Gradients are off inside the user's own collectives, whose results are not followed.
        if not torch.is_grad_enabled() or name.startswith(_OF_NO_ARGUMENT) or name == "__get__":
            return result
        outputs = _torch_private.tensors_within(result)
        if func is apply_linear:
            self._follow_linear(args[0], args[1], result)
        elif outputs:
            self._check_across(name, inputs, args, kwargs)
            self._follow(name, inputs[:1] if name in _OF_FIRST_ARGUMENT else inputs, outputs)
        return result

    def _follow_linear(self, layer: ConvertedLinear, x: torch.Tensor, y: torch.Tensor) -> None:
        if layer.parallel_mode is None:
            is_partial = layer.shard_specs["weight"].partial_grad
            self._follow("matmul", [x, *(() if is_partial else layer.parameters())], [y])
        elif layer.parallel_mode == "column" and not layer.gathers_output:
            self._split[y] = _SplitValue(layer.name, by_features=layer.style.parts == 1)
        elif y.requires_grad:
            self._sources[y] = layer.weight

    def _follow(self, name: str, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        split = next((x for x in inputs if x in self._split), None)
        sources = (self._source_of(x) for x in inputs if x not in self._split)
        source = next((one for one in sources if one is not None), None)
        for y in outputs:
            if split is None:
                if source is not None and y.requires_grad and not isinstance(y, nn.Parameter):
                    self._sources[y] = source
                continue
            column, by_features = self._split[split]
            if source is not None and y.requires_grad:
                self._refuse_parameter(source, column)
            keeps_features = (
                y.dim() <= 3 and y.shape[-1:] == split.shape[-1:] and name not in _PRODUCTS
            )
            self._split[y] = _SplitValue(column, by_features and keeps_features)

    def _source_of(self, x: torch.Tensor) -> torch.Tensor | None:
        if not isinstance(x, nn.Parameter):
            return self._sources.get(x)
        is_summed = has_partial_sum_hook(x) or getattr(x, "tensor_model_parallel", False)
        return x if x.requires_grad and not is_summed else None

    def _refuse_parameter(self, source: torch.Tensor, column: str) -> None:
        names = (name for name, one in self._model.named_parameters() if one is source)
        name = next(names, "a parameter of an earlier layer")
        key = pattern_of(name.rpartition(".")[0] if name.endswith(".weight") else name)
        self._refuse(
            f"{self._caller()} combines this rank's part of the output of {column} with {name}, "
            "or with a result of it, which all tensor-parallel ranks have whole. Each would get "
            f"only a part of its gradient. If it is used nowhere else, add {key!r}: {PARTIAL!r} "
            "to the plan. Otherwise leave the block out of the plan."
        )

    def _check_across(self, name: str, inputs: list[torch.Tensor], args: Any, kwargs: Any) -> None:
        split = self._split.get(inputs[0]) if inputs else None
        if split is None or not split.by_features or not inputs[0].requires_grad:
            return
        if name in _ACROSS:
            place, default = _ACROSS[name]
            dim = kwargs.get("dim", args[place] if len(args) > place else default)
            dims = dim if isinstance(dim, Sequence) else [dim]
            if not {None, -1, inputs[0].dim() - 1} & set(dims):
                return
        elif name not in _ALWAYS_ACROSS:
            return
        self._refuse(
            f"{self._caller()} calls {name}() across the output features of {split.column}, of "
            "which this rank has only a part. Give that layer the style 'packed_colwise' if it is "
            "a gate and a value, or else 'colwise_gather_output', and the next "
            "'rowwise_split_input'. Give a head 'replicate'."
        )

    def _check_random(self, name: str, inputs: list[torch.Tensor], args: Any, kwargs: Any) -> None:
        if name in _DROPOUTS:
            given = dict(zip(("input", "p", "training"), args, strict=False)) | kwargs
            draws = given.get("p") and given.get("training", given.get("train"))
        elif name == "scaled_dot_product_attention":
            draws = kwargs.get("dropout_p", args[4] if len(args) > 4 else 0)
        else:
            draws = name in _DRAWS
        if draws and (self._splits_tokens or any(x in self._split for x in inputs)):
            self._refuse(
                f"{self._caller()} calls {name}(), which draws from torch's generator, on a tensor "
                "that is split among ranks. They would not get one process's random numbers. Set "
                "its rate to zero, or use an nn.Dropout module."
            )

    def _caller(self) -> str:
        """The innermost of the model's modules whose code is running."""
        paths = {id(module): path for path, module in self._model.named_modules()}
        frame = inspect.currentframe()
        while frame is not None:
            module = frame.f_locals.get("self")
            if id(module) in paths and frame.f_code.co_name == "forward":
                return f"{paths[id(module)] or 'The model'} ({type(module).__name__})"
            frame = frame.f_back
        return "The model"

    def _refuse(self, message: str) -> None:
        raise LayoutError(f"{message} {how_to_allow(_CHECK)}")
