"""What Megatron's accessors report of a context."""

from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist


@dataclass(slots=True)
class AccessorTables:
    """A table by role for each kind of accessor, so that an accessor is one look-up.

    Megatron's setters overwrite entries of `sizes` and `ranks`. With no context, those are the only
    entries.

    Attributes:
        buffers: Megatron's scratch memory, by its kind.
    """

    sizes: dict[str, int] = field(default_factory=dict)
    ranks: dict[str, int] = field(default_factory=dict)
    members: dict[str, tuple[int, ...]] = field(default_factory=dict)
    groups: dict[str, dist.ProcessGroup] = field(default_factory=dict)
    buffers: dict[str, Any] = field(default_factory=dict)

    def clear(self) -> None:
        for table in (self.sizes, self.ranks, self.members, self.groups, self.buffers):
            table.clear()
