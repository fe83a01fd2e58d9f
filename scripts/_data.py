"""The training text, as bytes."""

import zlib
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch

from parallel_state import ArgumentError
from parallel_state._checks import ceil_div

VOCAB_SIZE = 256
_BLOCK_BYTES = 1 << 20
_MOST_BLOCKS = 16


class Text:
    """Batches that depend on the seed and the step alone, so a resume needs only the step."""

    def __init__(self, path: str | None, seq_len: int, seed: int) -> None:
        self.name = path or "Python's help topics"
        self._seq_len = seq_len
        self._seed = seed
        self.data = _read(path)
        if len(self.data) <= seq_len:
            raise ArgumentError(
                f"{self.name} has {len(self.data)} bytes, but a sample needs {seq_len + 1}. "
                "Use a longer file, or a smaller --seq-len."
            )

    def fingerprint(self) -> str:
        """Tells this text from others, wherever it lies. A large one is only sampled."""
        starts = range(0, len(self.data), _BLOCK_BYTES)
        checksum = 0
        for start in starts[:: ceil_div(len(starts), _MOST_BLOCKS)]:
            checksum = zlib.crc32(self.data[start : start + _BLOCK_BYTES].tobytes(), checksum)
        return f"{len(self.data):,} bytes with checksum {checksum:08x}"

    def samples(self, step: int, first: int, count: int) -> torch.Tensor:
        """Samples of that step's global batch, as [seq_len + 1, count]."""
        generator = np.random.default_rng([self._seed, step])
        starts = generator.integers(len(self.data) - self._seq_len, size=first + count)[first:]
        places = np.arange(self._seq_len + 1)[:, None] + starts
        return torch.from_numpy(self.data[places].astype(np.int64))


def _read(path: str | None) -> np.typing.NDArray[np.uint8]:
    if path is None:
        return np.frombuffer("".join(topics[name] for name in sorted(topics)).encode(), np.uint8)
    try:
        file = Path(path)
        if file.is_file() and file.stat().st_size:
            return np.memmap(file, np.uint8, "r")  # ranks share the pages, however large it is
        return np.frombuffer(file.read_bytes(), np.uint8)
    except OSError as error:
        raise ArgumentError(
            f"--data {path} cannot be read: {error.strerror}. Pass a text file."
        ) from error
