"""Moving boxes of tensors into and out of safetensors files."""

from __future__ import annotations

import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from parallel_state import ShardSpec
from parallel_state._sharding import Box, localize, plan_transfers, with_item

from .folder import sync
from .manifest import File, Manifest, StoredBox, damaged

# Torch's writer holds a whole file in memory, up to three times, so this bounds what a save needs.
FILE_BYTES = 64 << 20
_READ_BYTES = 1 << 20


@dataclass(frozen=True)
class Part:
    """A box of a whole tensor, as a view of this rank's memory."""

    section: str
    name: str
    shape: tuple[int, ...]  # of the whole tensor
    offsets: tuple[int, ...]
    view: torch.Tensor

    @property
    def box(self) -> Box:
        return Box(self.offsets, tuple(self.view.shape))


class _Read(NamedTuple):
    """One copy out of a file."""

    name: str
    stored: StoredBox
    in_stored: Box
    target: torch.Tensor


def parts_of(
    section: str, name: str, tensor: torch.Tensor, spec: ShardSpec | None = None
) -> list[Part]:
    """What this rank holds of a whole tensor. With no `spec`, all of it."""
    held, spec = localize(tensor, spec)
    pieces = (piece for piece in spec.pieces if math.prod(piece.sizes))
    return [
        Part(section, name, spec.global_shape, piece.offsets, held[piece.in_local])
        for piece in pieces
    ]


def write_parts(folder: Path, rank: int, parts: Iterable[Part]) -> list[tuple[File, list[Any]]]:
    """Write this rank's files. Returns each with the (name, offsets, sizes) of the boxes in it."""
    written = []
    for number, contents in enumerate(_pack(parts)):
        section = next(iter(contents.values())).section
        name = f"{section}/{rank:05d}-{number:03d}.safetensors"
        _write_file(folder / name, folder / f"writing-{rank}", contents)
        boxes = [(part.name, part.offsets, part.view.shape) for part in contents.values()]
        file = File(name, size=(folder / name).stat().st_size, crc32=_crc32(folder / name))
        written.append((file, boxes))
    return written


def _pack(parts: Iterable[Part]) -> list[dict[str, Part]]:
    """Divide parts among files.

    A file holds one box of a tensor, so each tensor's n-th parts go together.
    """
    files: list[dict[str, Part]] = []
    seen: Counter[tuple[str, str]] = Counter()
    filling: dict[tuple[str, int], tuple[dict[str, Part], int]] = {}
    for part in parts:
        seen[part.section, part.name] += 1
        series = part.section, seen[part.section, part.name]
        for block in _blocks(part):
            file, size = filling.get(series, ({}, 0))
            if not file or block.name in file or size + block.view.nbytes > FILE_BYTES:
                file = {}
                size = 0
                files.append(file)
            file[block.name] = block
            filling[series] = file, size + block.view.nbytes
    return files


def _blocks(part: Part, dim: int = 0) -> Iterator[Part]:
    """`part` in boxes that each fit in a file."""
    if part.view.nbytes <= FILE_BYTES:
        yield part
        return
    rows = max(1, FILE_BYTES * part.view.shape[dim] // part.view.nbytes)
    for index, view in enumerate(part.view.split(rows, dim)):
        offsets = with_item(part.offsets, dim, part.offsets[dim] + index * rows)
        yield from _blocks(replace(part, offsets=offsets, view=view), dim + 1)


def _write_file(file: Path, scratch: Path, contents: dict[str, Part]) -> None:
    """Write with torch's storage layer, whose files its own reader can reshard.

    Its planners are left out: they exchange pickles, need one group of all ranks, and allow a rank
    one box of a tensor.
    """
    from torch.distributed import checkpoint as dcp  # slow to import
    from torch.distributed.checkpoint import metadata, planner

    class Planner(dcp.DefaultSavePlanner):
        def resolve_data(self, write_item: dcp.WriteItem) -> torch.Tensor:
            return contents[write_item.index.fqn].view.to(
                "cpu", memory_format=torch.contiguous_format, copy=True
            )

    items = []
    for name, part in contents.items():
        chunk = dcp.ChunkStorageMetadata(torch.Size(part.offsets), part.view.shape)
        data = planner.TensorWriteData(
            chunk, metadata.TensorProperties(part.view.dtype), torch.Size(part.shape)
        )
        items.append(
            dcp.WriteItem(
                metadata.MetadataIndex(name), planner.WriteItemType.SHARD, tensor_data=data
            )
        )
    scratch.mkdir()  # the writer chooses its file's name, the same on every rank
    writer = dcp.HuggingFaceStorageWriter(str(scratch), save_distributed=True)
    (plan,) = writer.prepare_global_plan([dcp.SavePlan(items)])
    writer.write_data(plan, Planner()).wait()
    (written,) = scratch.iterdir()
    sync(written)  # the writer syncs before it flushes
    written.rename(file)
    scratch.rmdir()


def check_file(folder: Path, file: File) -> None:
    """Refuse a file that is not, to the byte, the one that was saved."""
    path = folder / file.name
    try:
        if (size := path.stat().st_size) != file.size:
            how = "is cut short" if size < file.size else "is not the file that was saved"
            raise damaged(
                path, f"{how}: it has {size:,} bytes, and the manifest lists {file.size:,}"
            )
        if _crc32(path) != file.crc32:
            raise damaged(
                path,
                "is damaged or belongs to another checkpoint: its checksum is not the manifest's",
            )
    except OSError as error:
        raise _unreadable(path, error) from error


class Reader:
    """Fills parts from the boxes that overlap them, and opens no other file."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self._path = path
        self._manifest = manifest
        self._reads: dict[int, list[_Read]] = defaultdict(list)  # by file

    def want(self, parts: Iterable[Part]) -> None:
        for part in parts:
            boxes = self._manifest.tensors[part.section][part.name].boxes
            for transfer in plan_transfers([stored.box for stored in boxes], [part.box]):
                stored = boxes[transfer.source]
                target = part.view[transfer.in_target.slices]
                self._reads[stored.file].append(
                    _Read(part.name, stored, transfer.in_source, target)
                )

    def files(self) -> list[File]:
        return [self._manifest.files[index] for index in self._reads]

    def check(self) -> None:
        """Make sure that this rank can open its files, and that they hold its boxes."""
        for path, opened, reads in self._opened():
            names = set(opened.keys())
            for name, stored, _, _ in reads:
                if name not in names or opened.get_slice(name).get_shape() != stored.sizes:
                    raise damaged(path, f"does not hold the part of {name} that the manifest lists")

    def read(self) -> None:
        for _, opened, reads in self._opened():
            for name, _, box, target in reads:
                if box.sizes:
                    target.copy_(opened.get_slice(name)[box.slices])
                else:  # a scalar cannot be sliced
                    target.copy_(opened.get_tensor(name))

    def _opened(self) -> Iterator[tuple[Path, Any, list[_Read]]]:
        # Here, so that the layers import with torch alone.
        from safetensors import SafetensorError, safe_open

        for file, reads in zip(self.files(), self._reads.values(), strict=True):
            path = self._path / self._manifest.folder / file.name
            try:
                opened = safe_open(path, "pt")
            except (OSError, SafetensorError) as error:
                raise _unreadable(path, error) from error
            with opened:
                yield path, opened, reads


def _unreadable(path: Path, error: Exception) -> Exception:
    if isinstance(error, FileNotFoundError):
        return damaged(path, "is missing")
    return damaged(path, f"cannot be read ({error})")


def _crc32(path: Path) -> int:
    checksum = 0
    with path.open("rb", buffering=0) as file:
        while data := file.read(_READ_BYTES):
            checksum = zlib.crc32(data, checksum)
    return checksum
