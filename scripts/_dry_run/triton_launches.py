"""Intercepting the launches of compiled Triton kernels, however a program makes them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from triton.compiler import CompiledKernel
from triton.runtime import JITFunction

_LAUNCHER_ARGUMENTS = 9  # the grid, the stream, the function, two kinds of metadata and two hooks

# Takes the kernel, its grid, its arguments, and the function that launches it.
Interceptor = Callable[[JITFunction, tuple[int, ...], tuple[object, ...], Callable[[], None]], None]


def intercept_launches(interceptor: Interceptor) -> None:
    """Have `interceptor` make each launch from now on."""
    get_launcher = CompiledKernel.run.fget

    def launch(compiled: CompiledKernel, launcher: Callable[..., None], *args: Any) -> None:
        own = args[_LAUNCHER_ARGUMENTS:]
        interceptor(compiled.src.fn, args[:3], own, partial(launcher, *args))

    CompiledKernel.run = property(
        lambda compiled: partial(launch, compiled, get_launcher(compiled))
    )
