"""Lets a recomputed forward pass see what the original one saw.

Dropout keys and FP8 scales move on between a forward pass and its recomputation. So a layer obtains
them through `replayable`, which keeps them on a tape that lives exactly as long as the activation
checkpoint around the call.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any, TypeVar

from . import _torch_private
from ._errors import StateError

_T = TypeVar("_T")
_ATTRIBUTE = "_parallel_state_tape"


class Tape:
    """The values that each call site obtained inside one checkpoint, in order."""

    def __init__(self) -> None:
        self._values: dict[Hashable, list[Any]] = defaultdict(list)
        self._cursors: Counter[Hashable] = Counter()
        self._pass: int | None = None

    def run(self, replaying: bool, function: Callable[[], _T]) -> _T:
        """Call `function` on this tape. Its frame marks the checkpoint on the stack."""
        self._cursors.clear()
        return function()

    def _next(self, site: Hashable) -> Any:
        # A retained graph replays again.
        if (now := _torch_private.backward_pass_id()) != self._pass:
            self._pass = now
            self._cursors.clear()
        values = self._values[site]
        self._cursors[site] += 1
        return values[(self._cursors[site] - 1) % len(values)]


def replayable(
    site: Hashable, produce: Callable[[], _T], *, matters: bool = True
) -> tuple[_T, bool]:
    """Call `produce`, or in a recomputation give what it gave originally. Also says which it was.

    `matters` is whether to refuse, rather than call `produce`, in a recomputation that cannot be
    traced back to its original.
    """
    if not _torch_private.may_be_checkpointed():
        return produce(), False
    recording, source = _tapes(sys._getframe(1))
    replayed = source is not None and site in source._values
    if source is not None and replayed:
        value = source._next(site)
    elif matters and _torch_private.backward_pass_id() is not None:
        raise StateError(
            "A layer with dropout or FP8 was run during a backward pass, by a recomputation that "
            "it cannot match to its first run, so the gradients would be wrong. Recompute it with "
            "layers.checkpoint(), outside any torch.compile region."
        )
    else:
        value = produce()
    for tape in recording:
        tape._values[site].append(value)
    return value, replayed


def _tapes(frame: FrameType | None) -> tuple[list[Tape], Tape | None]:
    """The innermost checkpoint that is replaying, and those inside it that are recording."""
    recording: list[Tape] = []
    while frame is not None:
        found = (
            [(frame.f_locals["self"], frame.f_locals["replaying"])]
            if frame.f_code is Tape.run.__code__
            else []
        )
        for owner, replaying in found or _torch_private.checkpoint_of(frame):
            tape = owner if isinstance(owner, Tape) else vars(owner).setdefault(_ATTRIBUTE, Tape())
            if replaying:
                return recording, tape
            recording.append(tape)
        frame = frame.f_back
    return recording, None
