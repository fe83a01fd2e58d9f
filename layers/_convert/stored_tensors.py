"""`SafetensorsReader`: reads boxes of stored tensors, and dequantises those in FP8."""

import json
import mmap
import os
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from parallel_state import ArgumentError
from parallel_state._errors import DamagedError
from parallel_state._sharding import Box
from parallel_state._validation import ceil_div

# The mapped pages of a file count as a process's memory, so a mapping serves only this many
# elements. Safetensors' own mapping is of a whole file, and parses its header each time.
BLOCK_ELEMENTS = 1 << 21
_LENGTH_BYTES = 8  # before a header


class _FileRange(NamedTuple):
    """Where a tensor's bytes are."""

    descriptor: int
    start: int
    stop: int
    dtype: torch.dtype
    shape: tuple[int, ...]


class SafetensorsReader:
    """The tensors of some safetensors files, with their FP8 scales applied.

    Args:
        paths: The files. Of two tensors with one key, the later counts.
        quantization: The `quantization_config` of config.json, if it has one.

    Attributes:
        shapes: By key, of all tensors but the scales.
    """

    def __init__(self, paths: Sequence[Path], quantization: Mapping[str, Any] | None) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._ranges: dict[str, _FileRange] = {}
        for path in paths:
            self._add_file(path)

        self._scales: dict[str, tuple[str, list[int]]] = {}  # by weight: its scale's key and block
        block = (quantization or {}).get("weight_block_size") or ()
        for key, place in self._ranges.items():
            if (quantization or place.dtype.itemsize == 1) and (scale := self._scale_of(key)):
                self._scales[key] = scale, self._block_of(key, scale, block)
            elif quantization and place.dtype == torch.float8_e4m3fn:
                raise ArgumentError(
                    f"{key} is stored in FP8, but its scale, "
                    f"{key}_scale_inv, is missing. Use a complete copy of the model."
                )
        for scale, _ in self._scales.values():
            del self.shapes[scale]

    def first_dtype(self) -> torch.dtype:
        """The dtype of the first tensor that a model can compute in."""
        dtypes = (self._ranges[key].dtype for key in self.shapes)
        usable = (dtype for dtype in dtypes if dtype.is_floating_point and dtype.itemsize > 1)
        return next(usable, torch.float32)

    def read(self, key: str, dtype: torch.dtype, box: Box | None = None) -> torch.Tensor:
        """A box of a tensor, or all of it, in new memory on the CPU."""
        box = box or Box.covering(self.shapes[key])
        target = torch.empty(box.sizes, dtype=dtype, device="cpu")
        self.read_into(target, key, box)
        return target

    def read_into(self, target: torch.Tensor, key: str, box: Box) -> None:
        """Copy a box of a tensor into `target`, which has the box's shape."""
        if box.numel == 0:
            return
        for block in Box.covering(box.sizes).blocks(BLOCK_ELEMENTS):
            in_stored = block.shifted(box.offsets)
            values = in_stored.of(self._mapped(key))
            if key in self._scales:
                values = self._scales_in(key, in_stored).mul_(values.float())
            block.of(target).copy_(values)

    def _add_file(self, path: Path) -> None:
        from safetensors import SafetensorError, safe_open  # so that `layers` imports without it

        try:
            # It stays open, so that an export to the same path cannot change what is read.
            descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            with safe_open(path, "pt") as file:  # checks the header and the file's size
                length = int.from_bytes(os.pread(descriptor, _LENGTH_BYTES, 0), "little")
                header = json.loads(os.pread(descriptor, length, _LENGTH_BYTES))
                header.pop("__metadata__", None)
                examples = {fields["dtype"]: key for key, fields in header.items()}
                dtypes = {code: file.get_tensor(key).dtype for code, key in examples.items()}
        except (OSError, SafetensorError) as error:
            raise DamagedError(
                f"{path} cannot be read ({error}). Copy or download it again."
            ) from error
        for key, fields in sorted(header.items()):
            start, stop = (_LENGTH_BYTES + length + offset for offset in fields["data_offsets"])
            shape = self.shapes[key] = tuple(fields["shape"])
            self._ranges[key] = _FileRange(descriptor, start, stop, dtypes[fields["dtype"]], shape)

    def _mapped(self, key: str) -> torch.Tensor:
        """A view of the file, of which only the pages that are used are read."""
        descriptor, start, stop, dtype, shape = self._ranges[key]
        first = start - start % mmap.ALLOCATIONGRANULARITY
        pages = mmap.mmap(descriptor, stop - first, access=mmap.ACCESS_COPY, offset=first)
        return torch.frombuffer(pages, dtype=dtype, offset=start - first).view(shape)

    def _scale_of(self, key: str) -> str | None:
        names = [f"{key}_scale_inv"]
        if self._ranges[key].dtype.itemsize == 1 and key.endswith(".weight"):
            module = key.removesuffix(".weight")
            names += [f"{module}.scale", f"{module}.qscale_weight"]
        return next((name for name in names if name in self.shapes), None)

    def _block_of(self, key: str, scale: str, configured: Sequence[int]) -> list[int]:
        """The shape of the blocks of a weight that share one scale."""
        shape = self.shapes[key]
        dtype = self._ranges[key].dtype
        grid = self.shapes[scale] + (1,) * (len(shape) - len(self.shapes[scale]))
        if len(grid) == len(shape) and dtype.is_floating_point:
            # Only the configuration can tell the size of blocks of which the last is cut short.
            block = [*[1] * len(shape), *configured][-len(shape) :]
            if tuple(map(ceil_div, shape, block)) == grid:
                return block
            if all(size % count == 0 for size, count in zip(shape, grid, strict=True)):
                return list(map(ceil_div, shape, grid))
        raise ArgumentError(
            f"{key} is {dtype} of shape {shape}, and {scale} has shape "
            f"{self.shapes[scale]}. That is not FP8 with a scale for each block or each tensor. "
            "Use an unquantised copy of the model."
        )

    def _scales_in(self, key: str, box: Box) -> torch.Tensor:
        """The float32 scale of each element in a box of a weight."""
        scale, block = self._scales[key]
        scales = self._mapped(scale).reshape(list(map(ceil_div, self.shapes[key], block)))
        # Bytes are E8M0 exponents.
        scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
        for dim, span in enumerate(box.slices):
            elements = torch.arange(span.start, span.stop, device="cpu")
            scales = scales.index_select(dim, elements // block[dim])
        return scales
