"""Each Triton kernel's time on a GPU, against a copy of as many bytes.

They are all bound by memory, so the copy is about the best that one can do. The bytes are the
fewest that the work needs: current scaling reads its input twice, and all else once.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from fp8._casts import CastConfig
from layers._backends.interface import CrossEntropyRows, Norm, NormInputs, RowDropout, Slots
from parallel_state.rng._internal import Mask

from .harness import Row, versus

_BF16 = torch.bfloat16
_CASTS = ("delayed", "current", "1 x 128", "128 x 128", "MXFP8")


class Case(NamedTuple):
    work: str
    launch: Callable[[], object]
    bytes_moved: int


def run(tokens: int = 8192, hidden: int = 4096, vocabulary: int = 32768) -> Iterator[Row]:
    if not torch.cuda.is_available():
        sys.exit("The kernels benchmark needs a CUDA device, and there is none.")
    for case in cases(tokens, hidden, vocabulary):
        source = torch.empty(case.bytes_moved // 2, dtype=torch.uint8, device="cuda").random_()
        times = {"ours": device_seconds(case.launch), "copy": device_seconds(source.clone)}
        yield versus(case.work, times, "copy")


def device_seconds(launch: Callable[[], object]) -> float:
    """The median time of a CUDA graph of `launch`, which leaves the host out, with a cold cache."""
    from triton.testing import do_bench

    launch()  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch()
    return do_bench(graph.replay, warmup=2, rep=10, return_mode="median") / 1000


def cases(tokens: int, hidden: int, vocabulary: int, device: str = "cuda") -> Iterator[Case]:
    """The kernels at the sizes of a Llama block, in bf16. Every cast writes both layouts."""
    from layers._backends.triton import kernels

    draw = partial(torch.randn, device=device, dtype=_BF16)
    x, grad = draw(tokens, hidden), draw(tokens, hidden)
    wide, gates = draw(tokens, hidden * 7 // 2), draw(tokens, hidden * 7)
    norm = NormInputs(x, draw(hidden), None, Norm(1e-5, zero_centered=False))

    def casting(
        work: str, kernel: Callable[..., object], read: int, written: int, *casts: str
    ) -> Iterator[Case]:
        for name in casts:
            passes = 2 if name == "current" else 1
            launch = partial(kernel, _cast_config(name, device))
            yield Case(f"{work}, {name}", launch, passes * read + written)

    yield from casting("Cast", partial(kernels.quantize, wide), wide.nbytes, wide.nbytes, *_CASTS)
    some = "bf16", *_CASTS[:3]
    yield from casting("RMSNorm", partial(kernels.norm, norm, _BF16), x.nbytes, x.nbytes, *some)
    swiglu = partial(kernels.activation, gates, "swiglu")
    yield from casting("SwiGLU", swiglu, gates.nbytes, wide.nbytes, *some)
    swiglu = partial(kernels.activation_backward, wide, gates, "swiglu")
    yield from casting("SwiGLU backward", swiglu, wide.nbytes + gates.nbytes, gates.nbytes, *some)

    rstd = kernels.norm(norm, _BF16, None)[2]
    backward: Callable[[], object] = partial(kernels.norm_backward, grad, norm, None, rstd)
    yield Case("RMSNorm backward", backward, 3 * x.nbytes)
    by_rows = kernels.quantize(wide, CastConfig(torch.float8_e4m3fn))
    yield Case("Transpose", partial(kernels.column_major, by_rows), wide.nbytes)

    angles = torch.randn(tokens, 1, 1, 128, device=device)
    rotate = partial(kernels.rotate, x.view(tokens, 1, -1, 128), angles.cos(), angles.sin())
    yield Case("Rotary positions", rotate, 2 * x.nbytes)
    dropout = RowDropout(Mask(0.1, 1, 0, True), torch.arange(tokens, device=device), tokens)
    drop = partial(kernels.dropout_add, x[:, None], grad[:, None], dropout)
    yield Case("Dropout and residual", drop, 3 * x.nbytes)

    slots = Slots.of(torch.randint(64, (tokens, 8), device=device), 8 * tokens)
    results, weights = draw(8 * tokens, hidden), torch.rand(tokens, 8, device=device)
    combine = partial(kernels.sum_slots, results, slots, weights)
    yield Case("Sum of 8 experts", combine, results.nbytes + x.nbytes)
    backward = partial(kernels.sum_slots_backward, grad, results, slots, weights)
    yield Case("Sum of 8 experts backward", backward, 2 * results.nbytes + x.nbytes)

    logits = draw(tokens, vocabulary)
    sums = partial(kernels.softmax_sums, logits, False, lambda top: top)
    yield Case("Cross entropy", sums, logits.nbytes)
    top, total, _ = sums()
    targets = torch.randint(vocabulary, (tokens,), device=device)
    rows = CrossEntropyRows(top, total.log(), targets, torch.ones_like(top))
    backward = partial(kernels.cross_entropy_gradient, logits, vocabulary, rows, 0.0, vocabulary)
    yield Case("Cross entropy backward", backward, 2 * logits.nbytes)


def _cast_config(name: str, device: str) -> CastConfig | None:
    make = partial(CastConfig, torch.float8_e4m3fn, columnwise=True)
    scale, amax = torch.ones((), device=device), torch.zeros((), device=device)
    return {
        "bf16": None,
        "delayed": make(scale=scale, amax=amax),
        "current": make(),
        "1 x 128": make(block=(1, 128), power_of_two=True),
        "128 x 128": make(block=(128, 128), power_of_two=True),
        "MXFP8": make(block=(1, 32), microscaling=True),
    }[name]
