"""`TorchCall`: one operation of the model's, as the check sees it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

# Operations across a dimension: where `dim` is among their arguments, and its default. None is all.
_REDUCTIONS = ("sum", "mean", "var", "std", "amax", "logsumexp", "softmax", "log_softmax", "cumsum")
_ACROSS: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys((*_REDUCTIONS, "flip"), (1, None)),
    **dict.fromkeys(("norm", "linalg_norm", "linalg_vector_norm", "roll"), (2, None)),
    "glu": (1, -1),
    "chunk": (2, 0),
    "normalize": (2, 1),
}
_ACROSS_FEATURES = ("layer_norm", "rms_norm")


class TorchCall(NamedTuple):
    """A call of a torch function or method, or of a function of ours that is `one_operation`.

    Attributes:
        inputs: The tensors among the arguments whose values it reads.
    """

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    inputs: list[torch.Tensor]

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "")

    def argument(self, place: int, *names: str, default: Any = None) -> Any:
        given = [
            *self.args[place : place + 1],
            *(self.kwargs[n] for n in names if n in self.kwargs),
        ]
        return given[0] if given else default

    def is_across(self, dim: int) -> bool:
        """Whether it combines or reorders the elements along that dimension of its first input."""
        count = self.inputs[0].dim()
        if self.name == "pad":  # two amounts for each dimension, from the last
            start = 2 * (count - 1 - dim % count)
            return any(self.argument(1, "pad")[start : start + 2])
        if self.name not in _ACROSS:
            return self.name in _ACROSS_FEATURES and dim % count == count - 1
        place, default = _ACROSS[self.name]
        given = self.argument(place, "dim", "dims", default=default)
        dims = given if isinstance(given, Sequence) else [given]
        return any(one is None or one % count == dim % count for one in dims)
