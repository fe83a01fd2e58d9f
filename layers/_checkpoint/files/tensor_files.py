"""Moving boxes of tensors into and out of safetensors files."""

import functools
import json
import os
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from parallel_state import ArgumentError
from parallel_state._sharding import Box

from ..catalog import Part, ReadItem, ReadPlan
from ..serialization import bytes_of
from .manifest import Manifest, TensorFile, damaged

FILE_BYTES = 64 << 20
_CHUNK_BYTES = 1 << 20  # stays in a CPU's cache between its checksum and its copy
_LENGTH_BYTES = 8  # before a header, and what that is padded to
_OFFSETS = "DCP_SHARDING_INFO"  # where torch.distributed.checkpoint looks for a box's place

FileParts = list[Part]  # of one file, the widest dtypes first, which keeps all aligned
# A file, and the name, offsets and sizes of each box in it.
WrittenFile = tuple[TensorFile, list[tuple[str, tuple[int, ...], tuple[int, ...]]]]


def pack(parts: Iterable[Part]) -> list[FileParts]:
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
    return [sorted(file.values(), key=lambda part: -part.view.itemsize) for file in files]


def write_files(folder: Path, rank: int, files: list[FileParts]) -> list[WrittenFile]:
    """Write this rank's files, and sync them to the disk.

    Torch's and safetensors' own writers would copy a file in memory, and hold Python's lock
    against a training thread.
    """
    written = []
    for number, contents in enumerate(files):
        name = f"{contents[0].section}/{rank:05d}-{number:03d}.safetensors"
        checksum = 0
        with (folder / name).open("xb") as file:
            for data in chain([memoryview(_header(contents))], *map(_chunks, contents)):
                checksum = zlib.crc32(data, checksum)
                file.write(data)
            file.flush()
            os.fsync(file.fileno())
            size = file.tell()
        written.append(
            (TensorFile(name, size, checksum), [(part.name, *part.box) for part in contents])
        )
    return written


@functools.cache
def dtype_code(dtype: torch.dtype) -> str:
    """The installed safetensors' name for `dtype`."""
    from safetensors.torch import save  # here, so that the layers import with torch alone

    try:
        data = save({"x": torch.empty(1, dtype=dtype, device="cpu")})
    except KeyError:
        raise ArgumentError(
            f"A safetensors file cannot hold {dtype}. Keep that tensor in another dtype."
        ) from None
    length = int.from_bytes(data[:_LENGTH_BYTES], "little")
    return json.loads(data[_LENGTH_BYTES : _LENGTH_BYTES + length])["x"]["dtype"]


def safetensors_header(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> bytes:
    """What a safetensors file begins with, if the bytes of `tensors` follow in that order."""
    fields: dict[str, object] = {"__metadata__": metadata}
    start = 0
    for name, tensor in tensors.items():
        span = start, start + tensor.nbytes
        code = dtype_code(tensor.dtype)
        fields[name] = {"dtype": code, "shape": tensor.shape, "data_offsets": span}
        start += tensor.nbytes
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def check_file(folder: Path, file: TensorFile) -> None:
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


def check_boxes(folder: Path, manifest: Manifest, plan: ReadPlan) -> None:
    """Make sure that this rank can open the files of its `plan`, and that they hold its boxes."""
    for path, opened, reads in _opened(folder, manifest, plan):
        names = set(opened.keys())
        places = json.loads((opened.metadata() or {}).get(_OFFSETS, "{}"))
        for section, name, stored, _, _ in reads:
            listed = dtype_code(manifest.catalog.tensors[section][name].dtype), stored.sizes
            found = opened.get_slice(name) if name in names else None
            is_alike = found is not None and (found.get_dtype(), found.get_shape()) == listed
            offsets = places.get(name, {}).get("saved_offsets", stored.offsets)
            if not is_alike or offsets != stored.offsets:
                raise damaged(path, f"does not hold the part of {name} that the manifest lists")


def read_boxes(folder: Path, manifest: Manifest, plan: ReadPlan) -> None:
    for _, opened, reads in _opened(folder, manifest, plan):
        for read in reads:  # the file is mapped, so only the pages of the box are read
            read.target.copy_(read.in_stored.of(opened.get_tensor(read.name)))


def _opened(
    folder: Path, manifest: Manifest, plan: ReadPlan
) -> Iterator[tuple[Path, Any, list[ReadItem]]]:
    """Each file that `plan` reads from, open, with those reads."""
    from safetensors import SafetensorError, safe_open

    for place, reads in plan.by_place.items():
        path = folder / manifest.files[place].name
        try:
            opened = safe_open(path, "pt")
        except (OSError, SafetensorError) as error:
            raise _unreadable(path, error) from error
        with opened:
            yield path, opened, reads


def _blocks(part: Part) -> Iterator[Part]:
    """Cut `part` into boxes that each fit in a file."""
    if part.view.nbytes <= FILE_BYTES:
        yield part
        return
    for block in Box.covering(part.box.sizes).blocks(FILE_BYTES // part.view.itemsize):
        yield Part(part.section, part.name, block.shifted(part.box.offsets), block.of(part.view))


def _header(contents: FileParts) -> bytes:
    places = {part.name: {"saved_offsets": part.box.offsets} for part in contents}
    metadata = {"format": "pt", "DCP_VERSION": "1.0", _OFFSETS: json.dumps(places)}
    return safetensors_header({part.name: part.view for part in contents}, metadata)


def _chunks(part: Part) -> Iterator[memoryview]:
    data = bytes_of(part.view).numpy().data
    for start in range(0, len(data), _CHUNK_BYTES):
        yield data[start : start + _CHUNK_BYTES]


def _unreadable(path: Path, error: Exception) -> Exception:
    if isinstance(error, FileNotFoundError):
        return damaged(path, "is missing")
    return damaged(path, f"cannot be read ({error})")


def _crc32(path: Path) -> int:
    checksum = 0
    buffer = memoryview(bytearray(_CHUNK_BYTES))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            checksum = zlib.crc32(buffer[:count], checksum)
    return checksum
