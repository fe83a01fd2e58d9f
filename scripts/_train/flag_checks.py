"""Refusing, before any rank runs, a model, a batch or a log file that cannot work."""

import argparse
import os
from contextlib import suppress

import torch

import layers
import parallel_state as ps

from .._flags import flag_of, settle_expert_flags
from .._gpt import build_chunks, micro_batch_size
from .._job import launched_world_size
from .._processes import check_local_ranks, memory_bytes

# Far beyond any model. Above them, even the other checks would take minutes or overflow.
_MOST = {
    "layers": 10**4,
    "hidden": 2**20,
    "experts": 2**16,
    "batch": 2**24,
    "seq_len": 2**26,
}
_BYTES_OF_A_PARAMETER = 12  # at the least: itself, its gradient and one moment, in float32


def check_fit(flags: argparse.Namespace, layout: ps.Layout) -> None:
    """Refuse a model or a batch that does not fit the layout, or this machine's memory."""
    is_local = launched_world_size() is None
    if is_local:
        check_local_ranks(layout.world_size)
    for name, most in _MOST.items():
        if (value := getattr(flags, name) or 0) > most:
            raise ps.ArgumentError(f"{flag_of(name)} {value} is too large. Use at most {most:,}.")
    if flags.hidden % (2 * flags.heads):
        raise ps.ArgumentError(
            f"--hidden {flags.hidden} does not give each of --heads {flags.heads} an even size, "
            f"which rotary positions need. Make --hidden a multiple of {2 * flags.heads}."
        )
    settle_expert_flags(flags)
    micro_batch_size(flags, layout)
    _check_length(flags, layout)
    chunks = build_chunks(flags, ps.ParallelContext.offline(layout, 0), torch.device("meta"))
    if not torch.cuda.device_count():
        _check_memory(flags, layout, chunks, ranks_here=layout.world_size if is_local else 1)


def check_log_file(path: str | None, data: str | None) -> None:
    """Refuse a log file that cannot be written, or is the `data`, without emptying it."""
    with suppress(OSError):
        if path and data and os.path.isfile(data) and os.path.samefile(path, data):
            raise ps.ArgumentError(
                f"--log-file {path} is the file of --data, which it would empty. Choose another "
                "path."
            )
    try:
        if path is not None:
            open(path, "a").close()
    except OSError as error:
        raise ps.ArgumentError(
            f"--log-file {path} cannot be written: {error.strerror}. Choose another path."
        ) from error


def _check_length(flags: argparse.Namespace, layout: ps.Layout) -> None:
    tp_pieces = layout.tp if flags.sequence_parallel else 1
    cp_pieces = 2 * layout.cp if layout.cp > 1 else 1
    for count in (cp_pieces, layout.cp * tp_pieces):
        if flags.seq_len % count:
            raise ps.LayoutError(
                f"--seq-len {flags.seq_len} cannot be cut into the {count} equal pieces that this "
                f"layout needs. Use a multiple of {count}."
            )


def _check_memory(
    flags: argparse.Namespace, layout: ps.Layout, chunks: list[layers.GPT], ranks_here: int
) -> None:
    parameters = sum(parameter.numel() for chunk in chunks for parameter in chunk.parameters())
    shards = layout.dp * layout.cp if flags.fsdp else 1
    needed = _BYTES_OF_A_PARAMETER * parameters * ranks_here // shards
    if needed > memory_bytes():
        raise ps.ArgumentError(
            f"A model of --layers {flags.layers} and --hidden {flags.hidden} needs at least "
            f"{needed / 1e9:,.1f} GB here, but this machine has {memory_bytes() / 1e9:.1f} GB. "
            "Make it smaller."
        )
