"""Random values: not CUDA's own, but like them a function of its generator's state."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch


class Philox(NamedTuple):
    """The state of a CUDA generator. Torch's own host code moves the offset on."""

    seed: int
    offset: int

    @classmethod
    def before(cls, operator: Any, args: Any, kwargs: dict[str, Any]) -> "Philox | None":
        """The state from which an operator is about to draw, if it draws."""
        if torch.Tag.nondeterministic_seeded not in operator.tags:
            return None
        given = [one for one in (*args, *kwargs.values()) if isinstance(one, torch.Generator)]
        devices = [
            one.device.index for one in args if isinstance(one, torch.Tensor) and one.is_cuda
        ]
        index = devices[0] if devices else torch.cuda.current_device()
        generator = given[0] if given else torch.cuda.default_generators[index]
        if generator.device.type != "cuda":  # the kernel says what is wrong with that
            return None
        return cls(generator.initial_seed(), generator.get_offset())

    def generator(self) -> torch.Generator:
        """A new one on the CPU, which takes only 32 bits of a seed."""
        digest = hashlib.blake2b(f"{self.seed % 2**64} {self.offset}".encode(), digest_size=4)
        return torch.Generator().manual_seed(int(digest.hexdigest(), 16))

    @contextmanager
    def as_default_generator(self) -> Iterator[None]:
        """For CPU kernels, some of which take no generator."""
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self.generator().get_state())
            yield
