"""The small collectives on one process group, of which those of `Peers` are made."""

from collections.abc import Callable
from typing import cast

import torch
import torch.distributed as dist

from .. import _torch_private
from .._encoding import as_bytes
from .._validation import ceil_div
from .._waits import waiting
from . import step_calls
from .store import with_prefix

_MOST_BYTES = 2**22  # in one value of the store, whose server takes 8 MiB

Gather = Callable[[str, dist.ProcessGroup], list[bytes] | None]


def world_group() -> dist.ProcessGroup:
    """Torch's default group, for callers that know that it is up."""
    return cast(dist.ProcessGroup, dist.group.WORLD)


def collective_device(group: dist.ProcessGroup) -> torch.device:
    """The device on which a tensor must be for a collective on `group`."""
    if "nccl" in dist.get_backend_config(group):
        return group.bound_device_id or torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def all_reduce(
    tensor: torch.Tensor, op: dist.ReduceOp.RedOpType, group: dist.ProcessGroup
) -> torch.Tensor:
    """`tensor` reduced over `group`, also if it is on a CPU and the group is NCCL's."""
    sent = tensor if tensor.is_cuda else tensor.to(collective_device(group))
    with waiting("all_reduce", group):
        if sent.is_cpu and step_calls.may_be_abandoned():
            step_calls.wait_for(dist.all_reduce(sent, op, group, async_op=True))
        else:
            dist.all_reduce(sent, op, group)
    return sent.to(tensor.device)


def all_gather_text(text: str, group: dist.ProcessGroup) -> list[bytes]:
    """Every member's ASCII `text`, in the group's order, and padded with blanks."""
    if dist.get_backend(group) == "fake":
        return [text.encode()] * group.size()
    mine = as_bytes(_padded(text, group)).to(collective_device(group))
    parts = mine.new_empty(group.size() * len(mine))
    _torch_private.all_gather(parts, mine, group, async_op=False)
    return [part.tobytes() for part in parts.cpu().numpy().reshape(group.size(), len(mine))]


def gather_text(text: str, group: dist.ProcessGroup) -> list[bytes] | None:
    """The result of `all_gather_text` on the first member, and None on the others."""
    padded = _padded(text, group)
    if collective_device(group).type != "cpu":
        # NCCL's gather would connect the first member to every other, when memory is fullest.
        return _gather_through_store(text.encode(), len(padded), group)
    mine = as_bytes(padded)
    parts = [torch.empty_like(mine) for _ in range(group.size())] if group.rank() == 0 else None
    dist.gather(mine, parts, group=group, group_dst=0)
    return None if parts is None else [part.numpy().tobytes() for part in parts]


def _gather_through_store(
    text: bytes, longest: int, group: dist.ProcessGroup
) -> list[bytes] | None:
    """Every member's `text` on the first member, by way of the group's store."""
    # The keys can be reused: the reduction that gave `longest` has waited for their deletion.
    store = with_prefix("parallel_state/gather", group.get_group_store())

    def keys_of(member: int) -> list[str]:
        return [f"{member}/{part}" for part in range(ceil_div(longest, _MOST_BYTES))]

    if group.rank() != 0:
        for part, key in enumerate(keys_of(group.rank())):
            store.set(key, text[part * _MOST_BYTES : (part + 1) * _MOST_BYTES] or b" ")
        return None
    texts = [text]
    for member in range(1, group.size()):
        texts.append(b"".join(store.multi_get(keys_of(member))))
        for key in keys_of(member):
            store.delete_key(key)
    return texts


def _padded(text: str, group: dist.ProcessGroup) -> bytes:
    """`text` with blanks, which make it as long as the longest member's."""
    longest = all_reduce(torch.tensor(len(text), device="cpu"), dist.ReduceOp.MAX, group)
    return text.encode().ljust(int(longest))
