"""The warning that `train` gives when its FP8 casts lose too much."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist
from torch import nn

import fp8
from parallel_state._peers import Peers

# The default run stays below a tenth of the first limit, and a sixth of the second.
_LIMITS = {"saturated": 0.01, "underflowed": 0.1}
_CONSEQUENCES = {
    "saturated": (
        "were clipped to FP8's range. Lower --lr, or use --fp8 current, whose scales never lag"
    ),
    "underflowed": (
        "were rounded to zero. Use --fp8 block or mxfp8, which scale small groups of values"
    ),
}
# Delayed scaling needs its first steps to find the scales, and a monitored step is slow.
_EARLY_STEPS = (4, 8, 16, 32, 64)
_INTERVAL = 100


@contextmanager
def checking_casts(model: list[nn.Module], step: int, uses_fp8: bool) -> Iterator[list[str]]:
    """Monitor the FP8 casts in the block, if `step` is one of the few that are checked.

    Yields a list, which after the block holds the whole job's warnings on every rank.
    """
    warnings: list[str] = []
    if not (uses_fp8 and (step in _EARLY_STEPS or step % _INTERVAL == 0)):
        yield warnings
        return
    with fp8.monitor(model) as monitor:
        yield warnings
    readings = [
        (f"the {operand} of {layer} on rank {dist.get_rank()}", reading)
        for layer, operands in monitor.report().items()
        for operand, reading in operands.items()
    ]
    own = {}
    for kind in _LIMITS:
        shares = [(getattr(reading, kind), place) for place, reading in readings]
        own[kind] = max(shares, default=(0.0, ""))
    everyones = Peers.of(dist.group.WORLD).all_gather(own)
    for kind, limit in _LIMITS.items():
        share, place = max(worst[kind] for worst in everyones)
        if share > limit:
            warnings.append(
                f"at step {step}, {share:.1%} of the values in {place} {_CONSEQUENCES[kind]}."
            )
