"""The ranks that must all make a call, and the two ways of naming those that do not."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from .. import _torch_private
from .._errors import AgreementError
from .._simulation import IS_SIMULATED
from .agreement import Barrier, Proposal
from .attendance import attendance
from .step_calls import step_call


@dataclass(frozen=True)
class Participants:
    """With the defaults, this rank alone.

    Attributes:
        channel: A name that no other set of ranks has in the store.
        ranks: Global ones.
        timeout: How long they wait for each other.
        need_store: Fail if the store is lost. Otherwise a meeting without rank 0 is then skipped,
            which is safe where collectives follow it and it serves only to name absent ranks.
    """

    channel: str = ""
    ranks: Collection[int] = ()
    timeout: timedelta = timedelta(0)
    need_store: bool = False

    @classmethod
    def of(cls, group: dist.ProcessGroup | None) -> Participants:
        """The members of any group. None is this rank alone. It is cheap enough for every step."""
        if group is None or torch.compiler.is_compiling():
            return cls()
        ranks = _torch_private.members_of(group)
        return cls(f"group {group.group_name}", ranks, _torch_private.timeout_of(group))

    def meet(
        self,
        purpose: str,
        settings: Mapping[str, object] | None = None,
        *,
        timeout: timedelta | None = None,
        failure: Exception | None = None,
    ) -> None:
        """Wait until all have come for `purpose`, with equal settings. Or raise on every one.

        Args:
            failure: Why this rank cannot go on. It raises that, and the others are told.
        """
        if self.is_alone:
            if failure is not None:
                raise failure
            return
        call = Barrier(attendance(), self.ranks, purpose, self.channel)
        if timeout is not None:
            call.timeout_argument = "timeout_minutes"
        texts = {name: str(value) for name, value in (settings or {}).items()}
        proposal = Proposal({"the call": purpose, **texts}, numbers={}, failure=failure)
        try:
            call.hold(proposal, timeout or self.timeout)
        except AgreementError as error:
            # Rank 0 may have finished, and taken the store with it, while other ranks go on.
            has_outlived_store = isinstance(error.__cause__, dist.DistError) and 0 not in self.ranks
            if self.need_store or not has_outlived_store:
                raise

    @contextmanager
    def meeting(self, purpose: str, settings: Mapping[str, object] | None = None) -> Iterator[None]:
        """`meet` after the block, which holds this rank's own checks and may add to `settings`."""
        try:
            yield
        except Exception as failure:
            self.meet(purpose, settings, failure=failure)
            raise
        self.meet(purpose, settings)

    def step_call(self, name: str, *, meet_first: bool = False) -> AbstractContextManager[None]:
        """Surrounds a call of every step. It costs no communication unless it is overdue.

        Args:
            meet_first: Hold a roll call before the first such call.
        """
        if torch.compiler.is_compiling() or self.is_alone:
            return nullcontext()
        if meet_first and f"{self.channel}:{name}" not in attendance().counts:
            self.meet(name)
        return step_call(name, self.channel, self.ranks, self.timeout, is_among_meetings=meet_first)

    @property
    def is_alone(self) -> bool:
        """Whether there is no other rank to wait for."""
        if len(self.ranks) <= 1 or not dist.is_initialized():
            return True
        return IS_SIMULATED or dist.get_backend() == "fake"  # the others may not exist
