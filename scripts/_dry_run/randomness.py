"""Random values on the null GPU. They are not CUDA's, but follow from its generator's state too."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch._ops import OpOverload


class Philox(NamedTuple):
    """The state of a CUDA generator. Torch's own host code moves the offset on."""

    seed: int
    offset: int

    @classmethod
    def before(
        cls, operator: OpOverload, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> "Philox | None":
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
        """A CPU generator seeded from this state, by a hash, since it takes only 32 bits."""
        digest = hashlib.blake2b(f"{self.seed % 2**64} {self.offset}".encode(), digest_size=4)
        return torch.Generator().manual_seed(int(digest.hexdigest(), 16))

    @contextmanager
    def as_default_generator(self) -> Iterator[None]:
        """Have the default CPU generator draw from this state, since some kernels take no other."""
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self.generator().get_state())
            yield
