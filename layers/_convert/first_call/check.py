"""`FirstCallCheck`, which runs a model's first training pass under a `TorchFunctionMode`.

The audit would see some of these faults later, as gradients that differ, but not their cause.
Others are the same on every rank.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from parallel_state import LayoutError, _torch_private
from parallel_state._allow import how_to_allow, is_allowed

from ..language_model import summed_loss
from ..linear import ConvertedLinear
from ..operations import Forward
from ..tensor_parallel import share_rotary_key
from .features import SplitFeatures
from .tokens import OwnTokens
from .torch_call import TorchCall

_CHECK = "conversion"
# These read the values of their first argument, and only the dtype or shape of any other.
_OF_FIRST_ARGUMENT = ("to", "type_as", "view_as", "expand_as", "reshape_as")
# Functions whose names start like these read no argument's values.
_OF_NO_ARGUMENT = ("new_", "empty_like", "zeros_like", "ones_like", "full_like")
_DROPOUTS = ("dropout", "dropout_", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")
_DRAWS = ("uniform_", "normal_", "bernoulli", "bernoulli_", "rand_like", "randn_like")


class FirstCallCheck:
    """Runs a model's first training pass under the check.

    Args:
        splits_tokens: Ranks that draw the same random numbers have different tokens.
        has_whole_output: All tensor-parallel ranks return the same, and get its whole gradient.
    """

    def __init__(self, splits_tokens: bool, has_whole_output: bool) -> None:
        self._splits_tokens = splits_tokens
        self._has_whole_output = has_whole_output
        self._has_passed = False

    def forward(self, model: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if self._has_passed or torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        # To run compiled code eagerly for one pass would not match a later recomputation.
        if is_allowed(_CHECK) or any(map(_torch_private.is_compiled, model.modules())):
            return forward(*args, **kwargs)
        with _CheckingMode(model, self._splits_tokens) as mode:
            output = forward(*args, **kwargs)
        if self._has_whole_output:
            mode.features.refuse_partial(_torch_private.tensors_within(output))
        self._has_passed = model.training  # dropout shows only then
        return output


class _CheckingMode(TorchFunctionMode):
    def __init__(self, model: nn.Module, splits_tokens: bool) -> None:
        super().__init__()
        self._model = model
        self._splits_tokens = splits_tokens
        self.features = SplitFeatures(model, self._refuse)
        self._tokens = OwnTokens(self._refuse)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or func in (summed_loss, share_rotary_key):
            return func(*args, **kwargs)
        call = TorchCall(func, args, kwargs, _torch_private.tensors_within([args, kwargs]))
        if call.name in _OF_FIRST_ARGUMENT:
            del call.inputs[1:]
        try:
            result = func(*args, **kwargs)
        except (RuntimeError, IndexError) as error:
            if type(error) in (RuntimeError, IndexError):  # not ours, nor one of memory or NCCL's
                self._explain(call, error)
            raise
        self._check_random(call)
        # Gradients are off inside collectives, whose results are not followed.
        is_followed = torch.is_grad_enabled() and not call.name.startswith(_OF_NO_ARGUMENT)
        outputs = _torch_private.tensors_within(result)
        if call.name == "__get__":  # `.T` is followed, but not `.data` or `.grad`
            outputs = [y for y in outputs if y.grad_fn is not None]
        if is_followed and call.inputs and outputs:
            self.features.follow(call, outputs)
            self._tokens.follow(call, outputs)
        return result

    def _explain(self, call: TorchCall, error: Exception) -> None:
        """If the operation failed on a rank's part of a tensor, say so."""
        if (column := self.features.column_behind(call.inputs)) is not None:
            part = f"the output of {column}"
            fix = "Take sizes from the tensor, as in view(batch, length, -1, head_size), or leave "
            fix += "the block out of the plan"
        elif self._tokens.are_in(call.inputs):
            part, fix = "the sequence", "Pass sequence_parallel=False"
        else:
            return
        raise LayoutError(
            f"{self._caller()} calls {call.name}() on this rank's part of {part}, which fails: "
            f"{str(error).rstrip('.')}. {fix}."
        ) from error

    def _check_random(self, call: TorchCall) -> None:
        if call.name in _DROPOUTS:
            draws = call.argument(1, "p") and call.argument(2, "training", "train")
        elif call.name == "scaled_dot_product_attention":
            draws = call.argument(4, "dropout_p")
        else:
            draws = call.name in (*_DRAWS, "gumbel_softmax")
        if draws and (self._splits_tokens or self.features.column_behind(call.inputs)):
            self._refuse(
                f"calls {call.name}(), which draws from torch's generator, on a tensor that is "
                "split among ranks. They would not get one process's random numbers. Set its rate "
                "to zero, or use an nn.Dropout module."
            )

    def _caller(self) -> str:
        """The innermost of the model's modules whose code is running."""
        paths = {id(module): path for path, module in self._model.named_modules()}
        frame = inspect.currentframe()
        while frame is not None:
            module = frame.f_locals.get("self")
            is_ours = isinstance(module, ConvertedLinear)
            if id(module) in paths and frame.f_code.co_name == "forward" and not is_ours:
                return f"{paths[id(module)] or 'The model'} ({type(module).__name__})"
            frame = frame.f_back
        return "The model"

    def _refuse(self, what: str) -> NoReturn:
        raise LayoutError(f"{self._caller()} {what} {how_to_allow(_CHECK)}")
