"""Attention's memory and time, forward and backward, alone and under context parallelism."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

import layers
import parallel_state as ps

from .harness import Row, deepspeed, on_ranks, peak_tensor_megabytes, race, versus

_LENGTHS = (1_600, 16_000)
_HEADS = 4
_HEAD_SIZE = 32
_DOCUMENTS = 32
_WINDOW = 255
# The ranks, and the layer's options.
_MEMORY_CASES: dict[str, tuple[int, dict[str, Any]]] = {
    "causal": (1, {}),
    "packed": (1, {}),
    "window": (1, {"window_size": (_WINDOW, 0)}),
    "invariant dropout": (1, {"attention_dropout": 0.1, "invariant_attention_dropout": True}),
    **{kind: (4, {"cp_comm_type": kind}) for kind in ("all_gather", "p2p", "a2a", "a2a+p2p")},
}


def run() -> Iterator[Row]:
    short, long = _LENGTHS
    memory = {name: on_ranks(ranks, _memory, name) for name, (ranks, _) in _MEMORY_CASES.items()}
    for name, (at_short, at_long) in memory.items():
        kind = name if _MEMORY_CASES[name][0] == 1 else f"{name} at CP 4"
        growth = long / short
        yield Row(
            f"Memory at {long:,} tokens, {kind}",
            f"{at_long:.1f} MB",
            f"{growth:g} x {at_short:.2f} MB at {short:,}",
            growth * at_short / at_long,
            target=0.995,  # no faster than the length, as printed
        )
    for length, ring, alone in zip(_LENGTHS, memory["p2p"], memory["causal"], strict=True):
        work = f"Memory of a ring's rank at CP 4, {length:,} tokens"
        yield Row(work, f"{ring:.1f} MB", f"One process: {alone:.1f} MB", alone / ring, 1.67)
    for length in _LENGTHS:
        tokens = f"{length:,} tokens"
        times = on_ranks(None, _packed, length)
        yield versus(f"{_DOCUMENTS} packed documents, {tokens}", times, "A dense mask", 8)
        yield versus(f"Ring at CP 2, {tokens}", on_ranks(2, _ring, length), "Torch's", 1)
        yield versus(f"All-to-all at CP 2, {tokens}", on_ranks(2, _a2a, length), "DeepSpeed", 1)
    yield versus(f"Invariant dropout, {short:,} tokens", on_ranks(None, _dropout, short), "None")


def _draw(length: int) -> list[torch.Tensor]:
    """This rank's queries, keys, values and output gradient."""
    rows = length // ps.get_context_parallel_world_size()
    return [torch.randn(rows, 1, _HEADS, _HEAD_SIZE, requires_grad=index < 3) for index in range(4)]


def _passes(attend: Callable[..., torch.Tensor], tensors: list[torch.Tensor]) -> Any:
    *inputs, grad = tensors
    y = attend(*inputs)
    return y.view(grad.shape), *torch.autograd.grad(y, inputs, grad.view(y.shape))


def _race(contenders: dict[str, Callable[[], Any]], length: int) -> dict[str, float]:
    wait = dist.barrier if dist.is_initialized() else object
    return race(contenders, rounds=5 if length > 4_000 else 60, wait=wait)


def _boundaries(length: int) -> torch.Tensor:
    """Of documents that are from half to one and a half times the mean length."""
    mean = length // _DOCUMENTS
    shifts = torch.randint(mean // 2, (_DOCUMENTS + 1,), generator=torch.Generator().manual_seed(0))
    shifts[[0, -1]] = 0
    return torch.arange(0, length + 1, mean) + shifts


def _memory(name: str) -> list[float]:
    ranks, options = _MEMORY_CASES[name]
    levels = [2, 2] if ranks == 4 else None
    ps.initialize_model_parallel(
        context_parallel_size=ranks, hierarchical_context_parallel_sizes=levels
    )
    attention = layers.DotProductAttention(_HEADS, _HEAD_SIZE, **options)

    def measure(length: int) -> float:
        bounds = _boundaries(length) if name == "packed" else None
        attend = partial(attention, cu_seqlens=bounds)
        # The profiler misses what Gloo's threads free, which varies from run to run.
        runs = 3 if ranks > 1 else 1
        return min(
            peak_tensor_megabytes(lambda: _passes(attend, _draw(length))) for _ in range(runs)
        )

    return [measure(length) for length in _LENGTHS]


def _packed(length: int) -> dict[str, float]:
    tensors = _draw(length)
    bounds = _boundaries(length)
    attention = layers.DotProductAttention(_HEADS, _HEAD_SIZE)

    def with_a_mask(*qkv: torch.Tensor) -> torch.Tensor:
        document = torch.searchsorted(bounds, torch.arange(length), right=True)
        allowed = (document[:, None] == document).tril()
        q, k, v = (x.permute(1, 2, 0, 3) for x in qkv)
        return F.scaled_dot_product_attention(q, k, v, allowed).permute(2, 0, 1, 3)

    contenders = {
        "ours": lambda: _passes(partial(attention, cu_seqlens=bounds), tensors),
        "A dense mask": lambda: _passes(with_a_mask, tensors),
    }
    torch.testing.assert_close(*(call() for call in contenders.values()), rtol=0, atol=1e-4)
    return _race(contenders, length)


def _dropout(length: int) -> dict[str, float]:
    tensors = _draw(length)
    options = {"ours": _MEMORY_CASES["invariant dropout"][1], "None": {}}
    contenders: dict[str, Callable[[], Any]] = {
        name: partial(_passes, layers.DotProductAttention(_HEADS, _HEAD_SIZE, **keywords), tensors)
        for name, keywords in options.items()
    }
    return _race(contenders, length)


def _ring(length: int) -> dict[str, float]:
    from torch.distributed.tensor.experimental._context_parallel import _attention as theirs

    group = ps.initialize_model_parallel(context_parallel_size=2).group("cp")
    tensors = _draw(length)
    attention = layers.DotProductAttention(_HEADS, _HEAD_SIZE, cp_comm_type="p2p")
    theirs.set_rotate_method("alltoall")  # its ring; the default gathers
    forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward

    def torchs() -> Any:
        q, k, v, grad = (x.detach().permute(1, 2, 0, 3) for x in tensors)
        y, lse, *_ = theirs._templated_ring_attention(group, 2, forward, q, k, v, is_causal=True)
        grads = theirs._templated_ring_attention_backward(
            group, 2, backward, grad, "grad_out", q, k, v, y, lse, is_causal=True, dropout_p=0.0
        )
        return tuple(x.permute(2, 0, 1, 3) for x in (y, *grads[:3]))

    contenders = {"ours": lambda: _passes(attention, tensors), "Torch's": torchs}
    torch.testing.assert_close(*(call() for call in contenders.values()), rtol=0, atol=1e-4)
    return _race(contenders, length)


def _a2a(length: int) -> dict[str, float]:
    group = ps.initialize_model_parallel(context_parallel_size=2).group("cp")
    deepspeed().init_distributed("gloo")
    from deepspeed.sequence.layer import DistributedAttention

    def causal(*qkv: torch.Tensor) -> torch.Tensor:
        q, k, v = (x.transpose(1, 2) for x in qkv)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)

    tensors = _draw(length)
    batch_first = [x.detach().transpose(0, 1).requires_grad_() for x in tensors]
    ours = layers.DotProductAttention(_HEADS, _HEAD_SIZE, cp_comm_type="a2a")
    theirs = DistributedAttention(causal, group, 2, 1)
    contenders = {
        "ours": lambda: _passes(ours, tensors),
        "DeepSpeed": lambda: _passes(lambda *qkv: theirs(*qkv, 0), batch_first),
    }
    return _race(contenders, length)
