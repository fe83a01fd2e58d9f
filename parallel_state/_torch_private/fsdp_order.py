"""A check that FSDP2's replicas are about to start the same collective, for ranks on CPUs.

Gloo aborts the process, or hangs, if they are not. The check is a small all-gather before each. On
a GPU it would make the host wait, so it is left out there.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from .._errors import AgreementError
from .._validation import name_ranks
from .distributed import members_of

GATHER, REDUCE, READ = range(3)

_ACTIONS = {
    GATHER: "gather {}",
    REDUCE: "reduce the gradients of {}",
    READ: "clip or unscale the gradients",
}
SAME_PASSES = (
    "Under FSDP2 every replica must run the same passes. For different numbers of microbatches, "
    "use Pipeline. Never skip a backward pass: a batch with no labels can use 0 * output.sum() as "
    "its loss."
)
SAME_UNITS = (
    "Choose units= so that every replica runs each unit, with the branches inside it, or use DDP."
)


def require_same_action(
    group: dist.ProcessGroup,
    action: int,
    unit: int,
    name_of: Callable[[int], str],
    wait: Callable[[Any], object] | None,
) -> None:
    """Raise on all ranks of `group` unless they pass the same action and unit.

    Args:
        name_of: Gives a unit's name for its number.
        wait: Waits for a collective, in place of its own method.
    """
    own = torch.tensor([action, unit], device="cpu")
    rows = [torch.empty_like(own) for _ in range(group.size())]
    work = group.allgather([rows], [own])
    try:
        work.wait() if wait is None else wait(work)
    except RuntimeError as error:  # it keeps its type, by which callers know a lost rank
        intent = _ACTIONS[action].format(name_of(unit))
        error.args = (f"{error}\nThis rank was about to {intent}. {SAME_PASSES}",)
        raise
    by_action = defaultdict(list)
    for rank, row in zip(members_of(group), rows, strict=True):
        by_action[tuple(row.tolist())].append(rank)
    if len(by_action) > 1:
        places = "; ".join(
            f"{name_ranks(ranks)} to {_ACTIONS[theirs].format(name_of(number))}"
            for (theirs, number), ranks in by_action.items()
        )
        raise AgreementError(
            f"Replicas ran different FSDP2 units or passes. Their next actions: {places}. "
            f"{SAME_PASSES} {SAME_UNITS}"
        )
