"""Attention's memory is linear in the length."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import layers
import parallel_state as ps
from layers._ops.attention import tiled
from tests.ranks import on_ranks


class Largest(TorchDispatchMode):
    """The most elements of any result, also inside our operators."""

    numel = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        inner = {"attention": tiled._forward, "attention_backward": tiled._backward}
        if operation.namespace == "parallel_state":
            with self:
                return inner[operation.__name__.partition(".")[0]]._init_fn(*args)
        result = operation(*args, **(kwargs or {}))
        sizes = (x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))
        self.numel = max([self.numel, *sizes])
        return result


@on_ranks(2)
def test_no_tensor_grows_with_the_square_of_the_length(rank):
    length = 4096
    calls = [
        ({}, {}),
        ({"attention_dropout": 0.1}, {}),
        ({"window_size": (2000, 0)}, {}),
        ({}, {"cu_seqlens": torch.tensor([0, 100, 3000])}),
        ({}, {"attention_mask": torch.arange(length)[None] > 3000}),
        ({}, {"sinks": torch.ones(1, requires_grad=True), "softcap": 30.0}),
    ]
    for cp, kind in ((1, None), (2, "all_gather"), (2, "p2p")):
        ps.destroy_model_parallel()
        ps.initialize_model_parallel(context_parallel_size=cp)
        for options, arguments in calls:
            x = torch.ones(length // cp, 1, 1, 8, requires_grad=True)
            attention = layers.DotProductAttention(1, 8, cp_comm_type=kind, **options)
            with Largest() as largest:
                attention(x, x, x, **arguments).sum().backward()
            assert x.numel() <= largest.numel <= 64 * length, (kind, options, arguments)
