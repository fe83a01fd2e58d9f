"""Saving: ranks offer what they hold, rank 0 picks each box's writer, and the manifest is last."""

import gc
import itertools
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from parallel_state import ParallelStateError
from parallel_state._groups import agreeing_after_audit
from parallel_state._peers import StoreTransport
from parallel_state._simulation import IS_SIMULATED, NO_SAVES

from ..._index import Model, ModelIndex, Optimizers
from ..catalog import Holdings, Offer, StoredBox
from ..full_state import gather_fp8_state
from ..objects import EXTRA, find_unequal
from ..serialization import serialize
from .background import PendingSave, failure_of_pending_save
from .commit import as_path, check_destination, commit, replacing, writing
from .extra import decode_extra, encode_extra
from .manifest import File, Manifest
from .snapshot import release_snapshot, snapshot
from .tensor_files import Contents, dtype_code, pack, write_files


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
    one rank is an error on all.

    Example:
        layers.save_checkpoint("runs/gpt", model, optimizer, extra={"step": step})

    Args:
        path: A folder that all ranks share. An earlier checkpoint there stays whole until the new
            one is, and other files are left alone.
        model: A module, a list of pipeline chunks, or their DDP or FSDP2 wrappers.
        optimizer: The one that trains it, a list of them, or None.
        extra: Such as the step and a data loader's state: tensors, arrays, numbers, strings and
            bytes, in lists, tuples, sets and dicts. Each rank's is stored.
        blocking: If False, copy this rank's share into the CPU's memory, and write it while
            training goes on. The result has a `wait()`, which raises any failure. Otherwise the
            next load does, or the next save once it is stored, or the process exits with status 1.
    """
    return Save(path, model, optimizer, extra).run(blocking)


@contextmanager
def _without_gc() -> Iterator[None]:
    """A plan's many small objects would set off a full collection, which can double the pause."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Save:
    """One rank's part in a save.

    Args:
        settings: What all ranks must have been given alike.
        beforehand: Rank 0 calls it before any write. All ranks warn of what it returns.
        afterwards: Rank 0 calls it once the checkpoint is whole.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        model: Model,
        optimizer: Optimizers | None,
        extra: Any,
        settings: Mapping[str, object] | None = None,
        beforehand: Callable[[], list[str]] = list,
        afterwards: Callable[[], None] = lambda: None,
    ) -> None:
        self._given_path = path
        self._index = ModelIndex(model)
        self._peers = self._index.whole_model_peers()
        self._optimizer = optimizer
        self._extra = extra
        self._settings = settings or {}
        self._beforehand = beforehand
        self._afterwards = afterwards
        self._held = ExitStack()  # by rank 0: the lock, and the new folder

    @torch.no_grad()
    @_without_gc()
    def run(self, blocking: bool) -> PendingSave | None:
        """The failure of an earlier save is no reason to lose this one, so it is raised last."""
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

    def _save(self, blocking: bool) -> tuple[dict[str, Any], PendingSave | None]:
        settings = {"blocking": bool(blocking), **self._settings}
        with agreeing_after_audit(self._index.context, "save_checkpoint()", settings):
            pass
        if IS_SIMULATED:  # its weights mean nothing, and must not replace real ones
            return {"warnings": [], "follows_failure": False}, None
        offer = Offer(self._index)
        fp8_state = gather_fp8_state(self._index)
        describe = partial(
            self._describe, offer, fp8_state, find_unequal(self._index, self._copy_extra)
        )
        pending = None
        try:
            plan = self._peers.run(describe, self._assign)
            files = pack(offer.parts[part] for part in plan["parts"][self._peers.rank])
            if plan["folder"] is None:
                return plan, None
            if blocking or plan["follows_failure"]:
                release_snapshot(self._index.chunks[0])
                self._write(plan["folder"], files)
            else:
                pending = self._write_in_background(plan["folder"], files)
        finally:
            if pending is None:
                self._held.close()
        return plan, pending

    def _raise_earlier_failure(self) -> None:
        if (failure := self._earlier_failure) is not None:
            kind = type(failure) if isinstance(failure, ParallelStateError) else ParallelStateError
            raise kind(
                f"This save is whole, in {self._path}, but the one before it, in the background, "
                f"failed: {failure}"
            )

    def _copy_extra(self) -> dict[str, torch.Tensor]:
        self._extra_data = serialize(self._extra, "extra")
        self._extra_fields = encode_extra(self._extra)
        return {EXTRA: self._extra_data}

    def _describe(
        self, offer: Offer, fp8_state: dict[str, torch.Tensor], unequal: list[str]
    ) -> dict[str, Any]:
        self._path = as_path(self._given_path).absolute()  # the program may change its folder
        offer.add_model(self._optimizer, "save_checkpoint()")
        offer.add_random_state()
        offer.add_fp8_state(fp8_state)
        offer.add_own_buffers(unequal)
        as_json = serialize(decode_extra(self._extra_fields), "extra")
        if EXTRA in unequal or not torch.equal(as_json, self._extra_data):
            offer.add_object(EXTRA, self._extra_data)
        for part in offer.parts:
            dtype_code(part.view.dtype)
        follows_failure = self._earlier_failure is not None
        return {**offer.describe(), "samples": offer.samples(), "follows_failure": follows_failure}

    def _assign(self, offers: list[Any]) -> dict[str, Any]:
        """On rank 0: which of its parts each rank writes, and where."""
        holdings = Holdings(dict(enumerate(offers)), self._peers.name, "the checkpoint")
        loads = [0] * len(offers)
        parts: list[list[int]] = [[] for _ in offers]
        for (_, _, box), copies in holdings.copies.items():
            writer = min(copies, key=lambda copy: loads[copy.rank])
            parts[writer.rank].append(writer.part)
            loads[writer.rank] += box.numel
        holdings.warnings += self._beforehand()
        folder = None
        if NO_SAVES:
            check_destination(self._path)
        else:
            folder = self._held.enter_context(replacing(self._path, self._peers.timeout))
            self._manifest = Manifest(self._extra_fields, folder, [], holdings.catalog)
        return {
            "folder": folder,
            "parts": list(map(sorted, parts)),
            "warnings": holdings.warnings,
            "follows_failure": any(offer["follows_failure"] for offer in offers),
        }

    def _write_in_background(self, folder: str, files: list[Contents]) -> PendingSave:
        """From here on, ranks speak through the store, and leave the groups to training."""
        transport = self._peers.background_transport("the save in the background", folder)
        copies: list[Contents] | Exception
        try:
            copies = snapshot(files, self._index.chunks[0])
        except Exception as failure:  # the others must hear of it
            copies = failure
        return PendingSave(partial(self._write, folder, copies, transport), transport)

    def _write(
        self,
        folder: str,
        files: list[Contents] | Exception,
        transport: StoreTransport | None = None,
    ) -> None:
        def write() -> list[Any]:
            if isinstance(files, Exception):
                raise files
            with writing(self._path):
                return write_files(self._path / folder, self._peers.rank, files)

        # Closed before the ranks are told, so that none returns to a folder that is still changing.
        self._peers.run(write, self._commit, always=self._held.close, transport=transport)

    def _commit(self, written: list[Any]) -> None:
        manifest = self._manifest
        for fields, boxes in itertools.chain.from_iterable(written):
            file = File(*fields)
            for name, offsets, sizes in boxes:
                box = StoredBox(len(manifest.files), offsets, sizes)
                manifest.catalog.tensors[file.section][name].boxes.append(box)
            manifest.files.append(file)
        commit(self._path, manifest)
        self._held.close()
        self._afterwards()
