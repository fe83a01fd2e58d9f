"""Saving: ranks list their shards, rank 0 picks each box's writer, and the manifest goes last."""

import gc
import itertools
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypedDict

import torch

from parallel_state import ParallelStateError
from parallel_state._groups import agreeing_after_audit
from parallel_state._peers import StoreTransport
from parallel_state._simulation import IS_SIMULATED, NO_SAVES

from ..._index import Model, ModelIndex, Optimizers
from ..catalog import GlobalShards, LocalShards, ShardList, StoredBox, gather_fp8_state
from ..objects import EXTRA, find_unequal
from ..serialization import serialize
from .background import PendingSave, failure_of_pending_save
from .commit import commit, replacing, writing
from .manifest import Manifest, TensorFile, json_copy
from .paths import as_path, check_destination
from .snapshot import release_snapshot, snapshot
from .tensor_files import FileParts, WrittenFile, dtype_code, pack, write_files


def save_checkpoint(
    path: str | os.PathLike[str],
    model: Model,
    optimizer: Optimizers | None = None,
    *,
    extra: Any = None,
    blocking: bool = True,
) -> PendingSave | None:
    """Save the weights, FP8 state, optimiser and random state, for any layout to load.

    Every rank of the model's context calls this, and writes a share of what it holds. A failure on
    one rank is an error on all. A full disk is a `ParallelStateError` that is also an `OSError`.

    A blocking save copies one tensor at a time. A save in the background stores the values as they
    were at the call, and needs CPU memory for this rank's whole share, pinned if the model is on a
    GPU. It keeps that memory for the next one, until a blocking save or the end of the model.

    The writing thread uses no process group. The next save or load waits for it, and so does Python
    before it exits. While the program waits, the watchdog names a rank whose disk hangs. If a rank
    dies, the save fails after about a minute, or after five seconds if another rank is exiting.

    Example:
        layers.save_checkpoint("runs/gpt", model, optimizer, extra={"step": step})

    Args:
        path: A folder that all ranks share. An earlier checkpoint there stays whole until the new
            one is, and other files are left alone.
        model: A module, a list of pipeline chunks, or their DDP or FSDP2 wrappers.
        optimizer: The one that trains it, a list of them for different parameters, or None. Its
            state is stored, and those settings of its groups that JSON can hold, but no other
            attribute. One whose state would be lost, as in an optimiser that it wraps, is refused.
        extra: Such as the step and a data loader's state: tensors, arrays, dtypes, numbers,
            strings, bytes and None, in lists, tuples, sets, deques and dicts. Each rank's is
            stored. A module's extra state may hold the same, and is stored if the module has both
            `get_extra_state` and `set_extra_state`.
        blocking: If False, copy this rank's share into the CPU's memory, and write it while
            training goes on. The result has a `wait()`, which raises any failure. Otherwise the
            next load does, or the next save once it is stored, or the process exits with status 1.
    """
    return SaveOperation(path, model, optimizer, extra).run(blocking)


@contextmanager
def _without_gc() -> Iterator[None]:
    """Disable the garbage collector, which can double the time for which a save stops training."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _WritePlan(TypedDict):
    """Rank 0's answer to the ranks' lists of shards."""

    folder: str | None  # the new subfolder, or None if saves are switched off
    parts: list[list[int]]  # by rank, which of its parts it writes
    warnings: list[str]
    follows_failure: bool  # whether any rank's last save in the background has failed


@dataclass
class SaveOperation:
    """One rank's part in a save.

    Attributes:
        settings: What all ranks must have been given alike.
        beforehand: Rank 0 calls it before any write. All ranks warn of what it returns.
        afterwards: Rank 0 calls it once the checkpoint is whole.
    """

    given_path: str | os.PathLike[str]
    model: Model
    optimizer: Optimizers | None
    extra: object
    settings: Mapping[str, object] = field(default_factory=dict)
    beforehand: Callable[[], list[str]] = list
    afterwards: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        self._index = ModelIndex(self.model)
        self._peers = self._index.whole_model_peers()
        self._lock = ExitStack()  # rank 0's; closing it also removes unused subfolders

    @torch.no_grad()
    @_without_gc()
    def run(self, blocking: bool) -> PendingSave | None:
        """Save. An earlier save's failure is no reason to lose this one, so it is raised last."""
        self._earlier_failure = failure_of_pending_save()
        try:
            plan, pending = self._save(blocking)
        except ParallelStateError as error:
            if self._earlier_failure is None:
                raise
            text = f"{error} The save before it failed too: {self._earlier_failure}"
            raise type(error)(text) from error
        for warning in plan["warnings"]:
            warnings.warn(warning, stacklevel=5)
        if plan["follows_failure"]:
            self._peers.run(self._raise_earlier_failure)
        return None if blocking else pending or PendingSave(lambda: None)

    def _save(self, blocking: bool) -> tuple[_WritePlan, PendingSave | None]:
        settings = {"blocking": bool(blocking), **self.settings}
        with agreeing_after_audit(self._index.context, "save_checkpoint()", settings):
            pass
        if IS_SIMULATED:  # its weights mean nothing, and must not replace real ones
            return {"folder": None, "parts": [], "warnings": [], "follows_failure": False}, None
        shards = LocalShards(self._index, self._index.stored_names())
        fp8_state = gather_fp8_state(self._index)
        unequal = find_unequal(self._index, self._copy_extra)
        describe = partial(self._describe, shards, fp8_state, unequal)
        pending = None
        try:
            plan = self._peers.run(describe, self._assign)
            files = pack(shards.parts[part] for part in plan["parts"][self._peers.rank])
            if plan["folder"] is None:
                return plan, None
            if blocking or plan["follows_failure"]:
                release_snapshot(self._index.chunks[0])
                self._write(plan["folder"], files)
            else:
                pending = self._write_in_background(plan["folder"], files)
        finally:
            if pending is None:
                self._lock.close()
        return plan, pending

    def _raise_earlier_failure(self) -> None:
        if (failure := self._earlier_failure) is not None:
            kind = type(failure) if isinstance(failure, ParallelStateError) else ParallelStateError
            raise kind(
                f"This save is whole, in {self._path}, but the one before it, in the background, "
                f"failed: {failure}"
            )

    def _copy_extra(self) -> dict[str, torch.Tensor]:
        self._extra_data = serialize(self.extra, "extra")
        self._json_extra = json_copy(self.extra)
        return {EXTRA: self._extra_data}

    def _describe(
        self, shards: LocalShards, fp8_state: dict[str, torch.Tensor], unequal: list[str]
    ) -> tuple[ShardList, bool]:
        """Fill `shards`. Returns their list, and whether this rank's last save has failed."""
        self._path = as_path(self.given_path).absolute()  # the program may change its folder
        shards.add_model(self.optimizer, "save_checkpoint()")
        shards.add_random_state()
        shards.add_fp8_state(fp8_state)
        shards.add_own_buffers(unequal)
        as_json = serialize(self._json_extra, "extra")
        if EXTRA in unequal or not torch.equal(as_json, self._extra_data):
            shards.add_object(EXTRA, self._extra_data)
        for part in shards.parts:
            dtype_code(part.view.dtype)  # refuses a dtype before any file is written
        return shards.describe(with_samples=True), self._earlier_failure is not None

    def _assign(self, messages: list[tuple[ShardList, bool]]) -> _WritePlan:
        """On rank 0: give each box to its least loaded holder, and make the new subfolder."""
        lists, have_failed = zip(*messages, strict=True)
        merged = GlobalShards(dict(enumerate(lists)), self._peers.name)
        problems = merged.check("the checkpoint")
        loads = [0] * len(lists)
        parts: list[list[int]] = [[] for _ in lists]
        for (_, _, box), copies in merged.copies.items():
            writer = min(copies, key=lambda copy: loads[copy.rank])
            parts[writer.rank].append(writer.part)
            loads[writer.rank] += box.numel
        problems += self.beforehand()
        folder = None
        if NO_SAVES:
            check_destination(self._path)
        else:
            folder = self._lock.enter_context(replacing(self._path, self._peers.timeout))
            self._manifest = Manifest(self._json_extra, folder, [], merged.catalog)
        return {
            "folder": folder,
            "parts": list(map(sorted, parts)),
            "warnings": problems,
            "follows_failure": any(have_failed),
        }

    def _write_in_background(self, folder: str, files: list[FileParts]) -> PendingSave:
        """Start the writing thread. It uses the store, and leaves the groups to training."""
        transport = self._peers.background_transport("the save in the background", folder)
        copies: list[FileParts] | Exception
        try:
            copies = snapshot(files, self._index.chunks[0])
        except Exception as failure:  # the others must hear of it
            copies = failure
        return PendingSave(partial(self._write, folder, copies, transport), transport)

    def _write(
        self,
        folder: str,
        files: list[FileParts] | Exception,
        transport: StoreTransport | None = None,
    ) -> None:
        def write() -> list[WrittenFile]:
            if isinstance(files, Exception):
                raise files
            with writing(self._path):
                return write_files(self._path / folder, self._peers.rank, files)

        # Closed before the ranks are told, so that none returns to a folder that is still changing.
        self._peers.run(write, self._commit, always=self._lock.close, transport=transport)

    def _commit(self, written: list[list[WrittenFile]]) -> None:
        """On rank 0: enter all ranks' files in the manifest, and commit it."""
        manifest = self._manifest
        for fields, boxes in itertools.chain.from_iterable(written):
            file = TensorFile(*fields)
            for name, offsets, sizes in boxes:
                box = StoredBox(len(manifest.files), list(offsets), list(sizes))
                manifest.catalog.tensors[file.section][name].boxes.append(box)
            manifest.files.append(file)
        commit(self._path, manifest)
        self._lock.close()
        self.afterwards()
