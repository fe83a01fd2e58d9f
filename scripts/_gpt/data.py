"""The training text, as bytes."""

import zlib
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from numpy.typing import NDArray

from parallel_state import ArgumentError
from parallel_state._validation import ceil_div

VOCAB_SIZE = 256
_BLOCK_BYTES = 1 << 20
_MOST_BLOCKS = 16
_HELD_OUT_SHARE = 20  # the last twentieth
_LONGEST_STREAM = 1 << 30

Bytes = NDArray[np.uint8]


class Text:
    """The text to train on. A batch depends only on the seed and the step, so resuming is exact."""

    def __init__(
        self, path: str | None, seq_len: int, seed: int, *, hold_out: bool = False
    ) -> None:
        self.name = path or "Python's help topics"
        self._seq_len = seq_len
        self._seed = seed
        whole = _read(path)
        held_out = max(seq_len + 1, len(whole) // _HELD_OUT_SHARE) if hold_out else 0
        if len(whole) - held_out <= seq_len:
            also = ", and --eval-every as many again" if hold_out else ""
            raise ArgumentError(
                f"{self.name} has {len(whole)} bytes, but a sample needs {seq_len + 1}{also}. "
                "Use a longer file, or a smaller --seq-len."
            )
        self.data, self.held_out = np.split(whole, [len(whole) - held_out])

    def fingerprint(self) -> str:
        """The text's length and checksum, whatever its path. A large text is only sampled."""
        starts = range(0, len(self.data), _BLOCK_BYTES)
        checksum = 0
        for start in starts[:: ceil_div(len(starts), _MOST_BLOCKS)]:
            checksum = zlib.crc32(self.data[start : start + _BLOCK_BYTES].tobytes(), checksum)
        return f"{len(self.data):,} bytes with checksum {checksum:08x}"

    def samples(self, step: int, first: int, count: int) -> torch.Tensor:
        """Samples of that step's global batch, as [seq_len + 1, count]."""
        return self._draw(self.data, [self._seed, step], first, count)

    def held_out_samples(self, first: int, count: int) -> torch.Tensor:
        """Samples of the held-out batch, which is the same at every step and for every seed."""
        return self._draw(self.held_out, [0], first, count)

    def _draw(self, text: Bytes, seed: list[int], first: int, count: int) -> torch.Tensor:
        generator = np.random.default_rng(seed)
        starts = generator.integers(len(text) - self._seq_len, size=first + count)[first:]
        places = np.arange(self._seq_len + 1)[:, None] + starts
        return torch.from_numpy(text[places].astype(np.int64))


def _read(path: str | None) -> Bytes:
    if path is None:
        return np.frombuffer("".join(topics[name] for name in sorted(topics)).encode(), np.uint8)
    try:
        file = Path(path)
        if file.is_file() and file.stat().st_size:
            return np.memmap(file, np.uint8, "r")  # ranks share the pages, however large it is
        with file.open("rb") as stream:
            data = stream.read(_LONGEST_STREAM + 1)
    except OSError as error:
        raise ArgumentError(
            f"--data {path} cannot be read: {error.strerror}. Pass a text file."
        ) from error
    if len(data) > _LONGEST_STREAM:
        raise ArgumentError(
            f"--data {path} is no regular file, so it is read into memory, but it gives more than "
            f"{_LONGEST_STREAM >> 30} GiB. Write the text to a file, and pass that."
        )
    return np.frombuffer(data, np.uint8)
