"""`SafetensorsReader`: reads boxes of the tensors in safetensors files, and dequantises FP8 ones."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from parallel_state import ArgumentError
from parallel_state._errors import DamagedError
from parallel_state._sharding import Box
from parallel_state._validation import ceil_div

# The mapped pages of a file count as a process's memory, so a file stays open only for this many
# elements.
BLOCK_ELEMENTS = 1 << 21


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
        self._paths: dict[str, Path] = {}
        self._codes: dict[str, str] = {}  # safetensors' names of the dtypes
        for path in paths:
            with _opened(path) as file:
                for key in file.keys():  # noqa: SIM118 (it is not a dict)
                    stored = file.get_slice(key)
                    self.shapes[key] = tuple(stored.get_shape())
                    self._codes[key] = stored.get_dtype()
                    self._paths[key] = path

        self._scales: dict[str, tuple[str, list[int]]] = {}  # by weight: its scale's key and block
        block = (quantization or {}).get("weight_block_size") or ()
        for key, code in self._codes.items():
            if scale := self._scale_of(key):
                self._scales[key] = scale, self._block_of(key, scale, block)
            elif quantization and code.startswith("F8_E4M3"):
                raise ArgumentError(
                    f"{key} in {self._paths[key]} is stored in FP8, but its scale, "
                    f"{key}_scale_inv, is missing. Use a complete copy of the model."
                )
        for scale, _ in self._scales.values():
            del self.shapes[scale]

    def first_dtype(self) -> torch.dtype:
        """The dtype of the first tensor that a model can compute in."""
        dtypes = {
            "F64": torch.float64,
            "F32": torch.float32,
            "F16": torch.float16,
            "BF16": torch.bfloat16,
        }
        codes = (self._codes[key] for key in self.shapes)
        return next((dtypes[code] for code in codes if code in dtypes), torch.float32)

    def read(self, key: str, dtype: torch.dtype, box: Box | None = None) -> torch.Tensor:
        """A box of a tensor, or all of it, in new memory on the CPU."""
        box = box or Box.covering(self.shapes[key])
        target = torch.empty(box.sizes, dtype=dtype, device="cpu")
        self.read_into(target, key, box)
        return target

    def read_into(self, target: torch.Tensor, key: str, box: Box) -> None:
        """Copy a box of a tensor into `target`, which has the box's shape."""
        for block in Box.covering(box.sizes).blocks(BLOCK_ELEMENTS):
            in_stored = block.shifted(box.offsets)
            values = in_stored.of(self._mapped(key))
            if key in self._scales:
                values = self._scales_in(key, in_stored).mul_(values.float())
            block.of(target).copy_(values)

    def _mapped(self, key: str) -> torch.Tensor:
        """A view of the file, of which only the pages that are used are read."""
        with _opened(self._paths[key]) as file:
            return file.get_tensor(key)

    def _scale_of(self, key: str) -> str | None:
        names = [f"{key}_scale_inv"]
        if self._codes[key].startswith("F8_") and key.endswith(".weight"):
            module = key.removesuffix(".weight")
            names += [f"{module}.scale", f"{module}.qscale_weight"]
        return next((name for name in names if name in self.shapes), None)

    def _block_of(self, key: str, scale: str, configured: Sequence[int]) -> list[int]:
        """The shape of the blocks of a weight that share one scale."""
        shape = self.shapes[key]
        grid = self.shapes[scale] + (1,) * (len(shape) - len(self.shapes[scale]))
        if len(grid) == len(shape) and self._codes[key].startswith(("F", "BF")):
            # Only the configuration can tell the size of blocks of which the last is cut short.
            block = [*[1] * len(shape), *configured][-len(shape) :]
            if tuple(map(ceil_div, shape, block)) == grid:
                return block
            if all(size % count == 0 for size, count in zip(shape, grid, strict=True)):
                return list(map(ceil_div, shape, grid))
        raise ArgumentError(
            f"{key} is {self._codes[key]} of shape {shape}, and {scale} has shape "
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


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open  # so that the layers import with torch alone

    try:
        with safe_open(path, "pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise DamagedError(f"{path} cannot be read ({error}). Copy or download it again.") from error
