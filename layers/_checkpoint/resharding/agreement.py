"""A decision of all ranks that is made again only when its grounds have changed."""

import json
from collections.abc import Callable
from typing import Any

from parallel_state._peers import Peers


class Agreement:
    """While no rank's facts change, checking them takes one small all-reduce.

    Attributes:
        answer: What rank 0 decided.
    """

    def __init__(self) -> None:
        self._facts: str | None = None
        self.answer: Any = None

    def renew(
        self,
        peers: Peers,
        look: Callable[[], Any],
        decide: Callable[[list[Any]], Any],
        share: Callable[[Any], Any] = lambda facts: facts,
    ) -> bool:
        """Every rank looks at its facts. Returns whether `answer` is new; a failure raises on all.

        Args:
            decide: Rank 0 calls it with all ranks' shares.
            share: From this rank's facts to what it sends.
        """
        facts = text = failure = None
        try:
            facts = look()
            text = json.dumps(facts)
        except Exception as error:
            failure = error
        if not peers.any(failure is not None or text != self._facts):
            return False

        def work() -> Any:
            if failure is not None:
                raise failure
            return share(facts)

        self.forget()
        self.answer = peers.run(work, decide)
        self._facts = text
        return True

    def forget(self) -> None:
        self._facts = None
