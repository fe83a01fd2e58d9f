"""Steps that all ranks of a model finish or fail together."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from parallel_state._errors import AgreementError, ArgumentError, ParallelStateError
from parallel_state._text import name_ranks

from .._training.inventory import Inventory


class StorageError(ParallelStateError, OSError):
    """The file system refused a write, or failed in the middle of a read."""


_KINDS = (StorageError, ArgumentError, AgreementError, ParallelStateError)


@dataclass(frozen=True)
class Ranks:
    """The ranks of a model's context. With no inventory, this process alone."""

    inventory: Inventory | None

    @property
    def rank(self) -> int:
        return 0 if self.inventory is None else self.inventory.rank

    @property
    def count(self) -> int:
        context = None if self.inventory is None else self.inventory.context
        return 1 if context is None else context.layout.world_size

    def name(self, ranks: list[int]) -> str:
        return name_ranks(
            ranks if self.inventory is None else list(map(self.inventory.global_rank, ranks))
        )

    def step(
        self, work: Callable[[], Any], decide: Callable[[list[Any]], Any] = lambda _: None
    ) -> Any:
        """Run `work` on every rank and `decide` on rank 0, with all their results.

        Return its answer on all. Results and the answer are JSON. Only rank 0 handles all ranks'
        results, so the total cost is linear. If either function raises anywhere, every rank raises.
        """
        if self.inventory is None or self.count == 1:
            return decide([work()])
        outcome, cause = _attempt(work)
        if (outcomes := self.inventory.collect(outcome)) is not None:
            if failed := [rank for rank, theirs in enumerate(outcomes) if "error" in theirs]:
                outcome = outcomes[failed[0]]
                if (
                    len(alike := [rank for rank in failed if outcomes[rank] == outcome])
                    < self.count
                ):
                    outcome = {
                        **outcome,
                        "error": f"{outcome['error']} (Seen on {self.name(alike)}.)",
                    }
            else:
                outcome, cause = _attempt(lambda: decide([theirs["value"] for theirs in outcomes]))
        outcome = self.inventory.announce(outcome)
        if "error" in outcome:
            raise _KINDS[outcome["kind"]](outcome["error"]) from (
                None if isinstance(cause, _KINDS) else cause
            )
        return outcome["value"]


def _attempt(function: Callable[[], Any]) -> tuple[dict[str, Any], Exception | None]:
    try:
        return {"value": function()}, None
    except ParallelStateError as error:
        kind = next(index for index, kind in enumerate(_KINDS) if isinstance(error, kind))
        return {"error": str(error), "kind": kind}, error
    except Exception as error:  # whatever it is, the other ranks must not wait for this one
        return {"error": f"{type(error).__name__}: {error}", "kind": -1}, error
