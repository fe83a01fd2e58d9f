"""Recording the operations that reach torch's dispatcher."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only


class Operations(TorchDispatchMode):
    """Each operation's name, with its arguments' shapes."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append(
            (
                func.overloadpacket.__name__,
                tree_map_only(torch.Tensor, lambda x: tuple(x.shape), args),
            )
        )
        return func(*args, **(kwargs or {}))

    def named(self, text):
        return [call for call in self.calls if text in call[0]]
