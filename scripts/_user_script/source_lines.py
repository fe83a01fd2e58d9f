"""Finding the line of the user's script that has made the current call."""

import os
import site
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

_HIDDEN = {"torch", "triton", *sys.stdlib_module_names}
_LIBRARY = {"parallel_state", "fp8", "layers"}
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages())
# The parts of the command that run the program.
_RUNNERS = tuple(
    f"{__name__.partition('.')[0]}.{name}"
    for name in ("_dry_run", "_processes", "_user_script", "_verify.user_script")
)


class SourceLine(NamedTuple):
    """A line of source code: the innermost of a call stack that is outside torch.

    Attributes:
        caller: If the line is in a library, the program's own line that led there.
    """

    file: str
    line: int
    function: str
    caller: "SourceLine | None" = None

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}"
        return f"{self.caller} (in {place})" if self.caller else place


def current_line() -> SourceLine:
    in_library = None
    for frame in _frames():
        module = frame.f_globals.get("__name__") or ""
        package = module.partition(".")[0]
        if package in _HIDDEN or module.startswith(_RUNNERS):
            continue
        code = frame.f_code
        line = SourceLine(os.path.basename(code.co_filename), frame.f_lineno, code.co_name)
        is_installed = code.co_filename.startswith(_INSTALLED) and package not in _own_packages()
        if package not in _LIBRARY and not is_installed:
            return in_library._replace(caller=line) if in_library else line
        in_library = in_library or line
    return in_library or SourceLine("the program's end", 0, "")


def _own_packages() -> tuple[str, str]:
    """The program's, even if it is an installed one that runs with -m."""
    return "__main__", (sys.modules["__main__"].__package__ or "").partition(".")[0]


def _frames() -> Iterator[FrameType]:
    """This thread's frames, and then the main thread's, on whose behalf autograd's thread works."""
    # Not the frames of this module: one that held itself would keep every caller's tensors alive.
    innermost = [sys._getframe(2)]
    if threading.current_thread() is not threading.main_thread():
        innermost.append(sys._current_frames()[threading.main_thread().ident or 0])
    for start in innermost:
        yield from (frame for frame, _ in traceback.walk_stack(start))
