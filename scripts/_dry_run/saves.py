"""Keeping a script's own checkpoints of guessed weights from doing harm.

In the sandbox, files are held in memory, where a large model's would not fit.
"""

from typing import Any

import torch
from torch.distributed.checkpoint import Metadata, state_dict_saver

from . import stub

_LEAST_BYTES_OF_A_HOLE = 2**22  # the stub makes smaller copies, and leaves zeros for larger ones


def shrink_saves() -> None:
    """Have `torch.save` leave holes in its files for zeros, and torch's DCP write nothing.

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
    state_dict_saver._save_state_dict = lambda *_args, **_kwargs: Metadata({})


def _is_zero(data: object) -> bool:
    if not isinstance(data, torch.UntypedStorage):
        return False
    with stub.plain_torch():
        return not stub.memory_at(data.data_ptr(), data.nbytes()).numpy().max()
