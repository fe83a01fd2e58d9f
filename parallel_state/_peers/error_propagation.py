"""Bringing one rank's error to the ranks that wait for it, on Gloo.

The rank writes its error to the store, and closes its connections. The ranks that were waiting for
it fail, read why, and close their connections in turn. NCCL's waits cannot be ended in this way.
"""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

import torch.distributed as dist

from .. import _torch_private
from .._errors import AgreementError
from . import missing_ranks
from .call_log import world_log
from .peers import Peers
from .store import count_in, within

_PATIENCE_SECONDS = 3.0
_LATE_SECONDS = 30.0  # for a rank that will fail too, but is still logging or saving


@dataclass(frozen=True)
class ErrorPropagation:
    """Spreads an error in the step call `name` to the `peers` that wait for this rank.

    Attributes:
        groups: All groups on which another rank may wait for this one.
        stage: This rank's place in its pipeline.
    """

    peers: Peers
    name: str
    groups: Collection[dist.ProcessGroup]
    stage: int

    def handle(self, error: Exception, *, has_communicated: bool) -> None:
        """Tell the others of this rank's own `error`, or raise the error that has caused it.

        Args:
            has_communicated: If not, and every rank has raised, the groups stay usable.
        """
        log = world_log()
        if log.has_reporter:
            return
        if _torch_private.is_communication_error(error):
            if (cause := self._read_cause()) is not None:
                self._close_connections()
                raise AgreementError(cause) from None
            return
        failures = f"{self.name}/{log.count(self.peers.scope, self.name)}"
        if has_communicated or not self._do_all_arrive(failures, _LATE_SECONDS):
            cause = missing_ranks.raised(self.name, log.rank, self.stage, error)
            key = self._key("cause")
            with suppress(dist.DistError, TimeoutError):
                within(_PATIENCE_SECONDS, lambda: log.store.compare_set(key, "", cause))
            self._close_connections()

    def _key(self, name: str) -> str:
        return f"{self.peers.scope}/errors/{name}"

    def _read_cause(self) -> str | None:
        """Why the connections have closed, if a rank has closed them on purpose."""
        store, key = world_log().store, self._key("cause")
        with suppress(dist.DistError, TimeoutError):
            if within(_PATIENCE_SECONDS, lambda: store.check([key])):
                return within(_PATIENCE_SECONDS, lambda: store.get(key)).decode()
        return None

    def _close_connections(self) -> None:
        for group in self.groups:
            _torch_private.close_connections(group)
        # The first rank to exit may take the store with it.
        self._do_all_arrive("readers", _PATIENCE_SECONDS)

    def _do_all_arrive(self, name: str, seconds: float) -> bool:
        store, key, size = world_log().store, self._key(name), self.peers.size
        limit = seconds + _PATIENCE_SECONDS
        with suppress(dist.DistError, TimeoutError):
            return within(limit, lambda: count_in(store, key, size, seconds, pollers=size))
        return False
