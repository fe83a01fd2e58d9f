"""Keeping a script's own checkpoints of guessed weights from doing harm.

In the sandbox, files are held in memory, where a large model's would not fit.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import FileSystemWriter, Metadata, state_dict_saver
from torch.distributed.checkpoint.utils import _DistWrapper

from . import stub

_LEAST_BYTES_OF_A_HOLE = 2**22  # the stub makes smaller copies, and leaves zeros for larger ones


def shrink_saves() -> None:
    """Have `torch.save` leave holes in its files for zeros, and torch's DCP write no file.

    DCP would refuse a checkpoint that lacks the shards of the ranks that do not run.
    """
    writer: Any = torch._C.PyTorchFileWriter
    write_record = writer.write_record

    def write_sparsely(file: Any, name: str, data: Any, size: int) -> None:
        if size > _LEAST_BYTES_OF_A_HOLE and _is_zero(data):
            file.write_record_metadata(name, size)
        else:
            write_record(file, name, data, size)

    writer.write_record = write_sparsely
    vars(state_dict_saver)["_save_state_dict"] = _save_no_shards


def _save_no_shards(
    state_dict: object,
    storage_writer: object,
    process_group: dist.ProcessGroup | None = None,
    coordinator_rank: int = 0,
    no_dist: bool = False,
    **_options: object,
) -> Metadata:
    """Make the folder, and one collective that stands for DCP's: a rank that saves alone hangs."""
    if isinstance(storage_writer, FileSystemWriter):
        storage_writer.fs.mkdir(storage_writer.path)
    _DistWrapper(process_group, not no_dist, coordinator_rank).broadcast_object(None)
    return Metadata({})


def _is_zero(data: object) -> bool:
    if not isinstance(data, torch.UntypedStorage):
        return False
    with stub.plain_torch():
        return not stub.memory_at(data.data_ptr(), data.nbytes()).numpy().max()
