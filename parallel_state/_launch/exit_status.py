"""Changing the exit status of a process that is already ending."""

import ctypes


def fail_at_exit() -> None:
    """From an `atexit` function, have the process end with the status 1.

    Python has chosen its status by then. This has C call `_exit(1)` once Python has run its other
    exit functions and flushed its files, which `os._exit` would skip.
    """
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
