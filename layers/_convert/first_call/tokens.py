"""Following a rank's own tokens through the layers, under sequence parallelism."""

from collections.abc import Callable
from typing import NoReturn

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..blocks import scatter_sequence
from .torch_call import TorchCall

_RESIZING = ("__getitem__", "narrow", "cat")


class OwnTokens:
    """Refuses code outside a block that mixes tokens, as a shift or a mean does.

    Args:
        refuse: Raises, given what the running module does wrong.
    """

    def __init__(self, refuse: Callable[[str], NoReturn]) -> None:
        self._refuse = refuse
        self._own = WeakIdKeyDictionary()  # the tensors of [batch, this rank's tokens, ...]

    def are_in(self, tensors: list[torch.Tensor]) -> bool:
        return any(x in self._own for x in tensors)

    def follow(self, call: TorchCall, outputs: list[torch.Tensor]) -> None:
        if call.function is scatter_sequence and outputs[0].dim() > 2:
            self._own[outputs[0]] = True
        x = next((one for one in call.inputs if one in self._own), None)
        if x is None:
            return
        y = outputs[0]
        is_resized = y.dim() == x.dim() and len(y) == len(x) and y.shape[1] != x.shape[1]
        is_mixed = x is call.inputs[0] and call.is_across(1)
        if y.requires_grad and (is_mixed or (call.name in _RESIZING and is_resized)):
            self._refuse(
                f"calls {call.name}() along the sequence, of which this rank has only a part. Move "
                "that into attention or the MLP, or pass sequence_parallel=False."
            )
        for y in outputs:
            if y.dim() > 2 and y.shape[:2] == x.shape[:2]:
                self._own[y] = True
