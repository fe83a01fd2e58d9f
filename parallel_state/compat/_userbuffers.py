"""Transformer Engine's userbuffers, which overlap TP communication with its modules' products."""

import importlib
import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress

import torch.distributed as dist

from .. import _torch_private
from .._errors import ArgumentError, LayoutError, StateError
from .._topology import RoleTable
from .._validation import one_of, ranges, whole_number


class Userbuffers:
    """One call of TE's `initialize_ub`, checked first so that all ranks can agree on it."""

    def __init__(
        self, table: RoleTable, shape: Sequence[int], options: Mapping[str, object]
    ) -> None:
        _check_layout(table)
        tp = table.layout.tp
        if not isinstance(shape, Sequence) or len(shape) != 2:
            raise ArgumentError(
                f"shape={shape!r} is not valid. Pass (sequence length x microbatch size, hidden "
                "size)."
            )
        tokens, hidden = (whole_number("shape", size) for size in shape)
        if tokens % tp:
            raise LayoutError(
                f"shape={shape!r} has {tokens} tokens, which tp={tp} does not divide. Use a "
                "multiple."
            )
        try:
            self._te = importlib.import_module("transformer_engine.pytorch")
        except Exception as error:  # a broken install raises many kinds
            raise StateError(
                "Userbuffers need Transformer Engine, which cannot be imported "
                f"({type(error).__name__}: {error}). Install parallel-state[te]."
            ) from error
        known = [
            name
            for name in inspect.signature(self._te.initialize_ub).parameters
            if name not in ("shape", "tp_size")
        ]
        for name in options:
            one_of("option", name, known)

        # TE would prefer torch's MPI back end wherever that is built in, even in a job that MPI did
        # not start.
        backend = "nccl" if "nccl" in dist.get_backend_config() else "gloo"
        self.arguments: dict[str, object] = {
            "shape": [tokens, hidden],
            "tp_size": tp,
            "bootstrap_backend": backend,
            **options,
        }
        if not options.get("quantization_modes"):
            modes = self._te.UserBufferQuantizationMode
            use_fp8 = self.arguments.pop("use_fp8", False)
            self.arguments["quantization_modes"] = [modes.FP8 if use_fp8 else modes.NONE]
        self._groups: list[dist.ProcessGroup] = []

    def create(self) -> None:
        before = set(_torch_private.live_groups())
        try:
            self._te.initialize_ub(**self.arguments)
        except Exception as error:
            self._groups = [group for group in _torch_private.live_groups() if group not in before]
            if "already initialized" in str(error):
                raise StateError(
                    "Transformer Engine has userbuffers already, and a process can have one set. "
                    "Destroy those first."
                ) from error
            self.destroy()  # TE would take the half-made set for a whole one
            raise
        self._groups = [group for group in _torch_private.live_groups() if group not in before]

    def destroy(self) -> None:
        self._te.destroy_ub()
        while self._groups:  # TE makes these for its set-up, and never destroys them
            with suppress(ValueError):  # the user has destroyed the whole world
                dist.destroy_process_group(self._groups.pop())


def _check_layout(table: RoleTable) -> None:
    layout = table.layout
    if layout.tp == 1:
        raise LayoutError(
            "Userbuffers overlap tensor-parallel communication, but tp=1. Leave them out, or raise "
            "tp."
        )
    if layout.world_size != dist.get_world_size():
        raise LayoutError(
            f"This context has {layout.world_size} of the world's {dist.get_world_size()} ranks, "
            "but Transformer Engine sets userbuffers up on all of them. Use a context over the "
            "whole world."
        )
    if (first := layout.ranks(0, "tp"))[-1] != layout.tp - 1:
        raise LayoutError(
            f"Transformer Engine takes each {layout.tp} consecutive ranks for a TP group, but "
            f"order={layout.order!r} makes one of ranks {ranges(first)}. Put 'tp' first in the "
            "order."
        )
