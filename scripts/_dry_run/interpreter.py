"""Computing the values of our Triton kernels on the CPU.

Each is compiled and launched as on a GPU, and then run in Triton's interpreter over the same bytes.
Other kernels are only launched: the interpreter's bfloat16 arithmetic, which ours avoid, is wrong.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray
from torch.utils._pytree import tree_map_only
from triton.runtime import JITFunction, interpreter

from . import stub
from .operators import are_computed
from .triton_launches import intercept_launches

_OURS = "layers._backends.triton.kernels."
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def interpret_our_kernels(before_use: Callable[[], None]) -> None:
    """Patch Triton, so that our kernels are interpreted wherever their arguments are computed."""
    lock = threading.Lock()  # the interpreter changes `triton.language` while it runs

    def run(
        kernel: JITFunction, grid: object, args: tuple[object, ...], launch: Callable[[], None]
    ) -> None:
        if not kernel.fn.__module__.startswith(_OURS) or not are_computed(args):
            launch()
            return
        before_use()
        with lock:
            with stub.in_operator():
                launch()
            with _interpreting():
                interpreted = interpreter.InterpretedFunction(kernel.fn)
                on_cpu = tree_map_only(torch.Tensor, _as_compiled, stub.on_cpu(args))
                interpreted.run(*on_cpu, grid=grid, warmup=False)

    intercept_launches(run)


def _as_compiled(x: torch.Tensor) -> torch.Tensor:
    """Our kernels are launched with FP8 tensors, but compiled for their bytes."""
    return x.view(torch.uint8) if x.is_floating_point() and x.itemsize == 1 else x


@contextmanager
def _interpreting() -> Iterator[None]:
    """Have functions that were decorated for the compiler, Triton's own among them, interpreted."""
    with ExitStack() as stack:
        stack.enter_context(stub.plain_torch())
        stack.enter_context(np.errstate(all="ignore"))  # a GPU overflows without a word, too
        stack.enter_context(mock.patch.object(JITFunction, "__call__", _call_interpreted))
        stack.enter_context(mock.patch.object(interpreter, "_convert_float", _convert))
        builder = interpreter.InterpreterBuilder
        stack.enter_context(mock.patch.object(builder, "create_inline_asm", _convert_to_fp8))
        # A launch does this for the names that its kernel sees, and Triton's functions see others.
        stack.callback(interpreter._patch_lang(tl.max.fn).restore)
        yield


def _call_interpreted(function: JITFunction, *args: object, **kwargs: object) -> object:
    rewritten = interpreter.InterpretedFunction.rewritten_fn.get(function.fn)
    return (rewritten or interpreter.InterpretedFunction(function.fn).rewrite())(*args, **kwargs)


def _convert(
    data: NDArray[np.generic], source: tl.dtype, target: tl.dtype, _rounding: object
) -> NDArray[np.generic]:
    """Cast as a GPU does, to nearest even. The interpreter rounds wrongly."""
    raw = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
    values = torch.from_numpy(raw.copy()).view(_DTYPES[source.name]).float()
    dtype = _DTYPES[target.name]
    converted = values.to(dtype).view(torch.uint8).numpy()
    return converted.view(f"u{dtype.itemsize}").reshape(data.shape)


def _convert_to_fp8(
    _builder: object, assembly: str, _constraints: str, operands: list[Any], *_: object
) -> SimpleNamespace:
    """Do what our kernels' only inline assembly does: convert float32 to FP8, saturating."""
    dtype = torch.float8_e5m2 if "e5m2" in assembly else torch.float8_e4m3fn
    limit = torch.finfo(dtype).max
    converted = torch.tensor(operands[0].data).clamp(-limit, limit).to(dtype)
    result = interpreter.TensorHandle(converted.view(torch.uint8).numpy(), tl.uint8)
    return SimpleNamespace(get_result=lambda _index: result)
