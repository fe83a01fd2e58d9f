"""Finding out which process group an NCCL communicator belongs to.

NCCL is told only a size and a rank. So each back end gets a store of its own, and the key under
which it looks for its `ncclUniqueId` names the communicator. No rank then waits for another's id.
"""

import inspect
import re
import sys
import threading
from collections.abc import Iterator
from datetime import timedelta
from typing import Any
from unittest import mock

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from .collectives import Communicator
from .recording import Membership

_UNIQUE_ID_BYTES = 128


class Groups:
    """Patches torch's making of groups, to learn the name and members of each communicator.

    Attributes:
        memberships: The groups that this rank has made, and belongs to.
    """

    def __init__(self, rank: int, world: int, *, all_ranks_run: bool) -> None:
        self.memberships: list[Membership] = []
        self._rank = rank
        self._thread = threading.local()
        self._stores: list[dist.Store] = []  # C++ does not keep their Python side alive
        self._follow_new_groups()
        self._follow_splits()
        if not all_ranks_run:
            _skip_rendezvous(rank, world, self._stores)

    def being_connected(self) -> Communicator:
        """The communicator whose id this thread has last handled."""
        group, key = self._thread.last_key
        # Unbatched sends get a communicator for each pair of ranks.
        if pair := re.search(r"(\d+):(\d+)$", key):
            members = tuple(group.members[int(index)] for index in dict.fromkeys(pair.groups()))
            return Communicator(f"{group.name} {members}", group.role, members)
        return group

    def being_split_off(self) -> Communicator:
        """The group that this thread is making from the communicator of another."""
        return self._thread.group

    def _begin(self, group: Communicator) -> Communicator:
        self._thread.group = group
        if self._rank in group.members:
            self.memberships.append(Membership(group.role, group.members))
        return group

    def _follow_new_groups(self) -> None:
        make_group = c10d._new_process_group_helper
        signature = inspect.signature(make_group)

        def with_own_stores(*args: Any, **kwargs: Any) -> object:
            given = signature.bind(*args, **kwargs).arguments
            members = tuple(given["global_ranks_in_group"] or range(given["group_size"]))
            role = _role(given.get("group_desc"))
            group = self._begin(Communicator(given["group_name"], role, members))

            def prefix_store(prefix: str, store: dist.Store) -> dist.Store:
                if prefix in ("cpu/", "cuda/"):  # a back end's, and not the group's
                    store = _BackendStore(group, self._thread)
                    self._stores.append(store)
                return dist.PrefixStore(prefix, store)

            with mock.patch.object(c10d, "PrefixStore", prefix_store):
                return make_group(*args, **kwargs)

        c10d._new_process_group_helper = with_own_stores

    def _follow_splits(self) -> None:
        split_group = dist.ProcessGroup.split_group

        def noting_members(parent: dist.ProcessGroup, ranks: list[int], **options: Any) -> object:
            of_parent = dist.get_process_group_ranks(parent)
            members = tuple(of_parent[index] for index in ranks)
            role = _role(options.get("group_desc"))
            self._begin(Communicator(options["group_name"], role, members))
            return split_group(parent, ranks, **options)

        dist.ProcessGroup.split_group = noting_members  # type: ignore[method-assign,assignment]


def gloo_communicator(group: dist.ProcessGroup) -> Communicator:
    members = tuple(dist.get_process_group_ranks(group))
    return Communicator(f"gloo {group.group_name}", _role(group.group_desc), members)


def _role(description: str | None) -> str:
    return {"default_pg": "world", "undefined": "unnamed", None: "unnamed"}.get(
        description, str(description)
    )


def _skip_rendezvous(rank: int, world: int, stores: list[dist.Store]) -> None:
    """Give this rank a store of its own, since the rank that would host one may not run."""

    def alone(*_args: object, **_kwargs: object) -> Iterator[tuple[dist.Store, int, int]]:
        stores.append(_UnsharedStore())
        yield stores[-1], rank, world

    handlers = sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers
    handlers.update(dict.fromkeys(handlers, alone))


class _UnsharedStore(dist.Store):
    """A store that no other rank writes to, so that to wait for a key is an error."""

    def __init__(self) -> None:
        super().__init__()
        self._inner = dist.HashStore()

    def set(self, key: str, value: str) -> None:
        self._inner.set(key, value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._inner.get(key)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        if not self._inner.check(keys):
            raise dist.DistStoreError(
                f"This waits for another rank to write {keys[0]!r}, but unless all ranks run, each "
                "rank has a store of its own. Run all ranks of a smaller job."
            )

    def add(self, key: str, value: int) -> int:
        return self._inner.add(key, value)

    def compare_set(self, key: str, expected_value: str, desired_value: str) -> bytes:
        return self._inner.compare_set(key, expected_value, desired_value)

    def check(self, keys: list[str]) -> bool:
        return self._inner.check(keys)

    def delete_key(self, key: str) -> bool:
        return self._inner.delete_key(key)

    def clone(self) -> dist.Store:
        return self


class _BackendStore(_UnsharedStore):
    """One back end's store. It notes each key, and answers it with a made-up `ncclUniqueId`."""

    def __init__(self, group: Communicator, thread: threading.local) -> None:
        super().__init__()
        self._group = group
        self._thread = thread

    def set(self, key: str, value: str) -> None:
        self._thread.last_key = self._group, key

    def get(self, key: str) -> bytes:
        self._thread.last_key = self._group, key
        return bytes(_UNIQUE_ID_BYTES)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        pass
