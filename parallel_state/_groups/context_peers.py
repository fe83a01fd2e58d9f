"""A context's ranks as `Peers`, and the calls that concern all of them."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch.distributed as dist

from .._peers import AuditChannel, ErrorPropagation, Peers, Settings
from .context import ParallelContext


def peers_of(context: ParallelContext | None, role: str | None = None) -> Peers:
    """All ranks of `context`, or of this rank's group `role`. With no context, this process."""
    if context is None:
        return Peers()
    peers = context._peers(role)
    # With no groups there is no roll call either: the first collective says why they are missing.
    return peers if context._communicators.by_role else replace(peers, scope="")


def audit_channel_of(context: ParallelContext | None) -> AuditChannel | None:
    """The audit's channel, unless this rank is alone or its groups are not there."""
    if context is None or context.layout.world_size == 1:
        return None
    if not (context._communicators.by_role and dist.is_initialized()):
        return None
    context._audit = context._audit or AuditChannel(context._peers())
    return context._audit


@contextmanager
def agreeing_after_audit(
    context: ParallelContext | None, call: str, settings: Settings | None = None
) -> Iterator[None]:
    """`Peers.agreeing` for all ranks, at whose end they also raise what the audit has found."""
    channel = audit_channel_of(context)
    with (
        channel.roll_call() if channel else nullcontext(),
        peers_of(context).agreeing(call, settings),
    ):
        yield


@contextmanager
def failing_together(
    context: ParallelContext | None, call: str, *, has_communicated: bool
) -> Iterator[None]:
    """If the block raises on one rank of a pipeline on Gloo, have it raise on all the context's.

    Use it inside the `Peers.step_call` of that name.

    Args:
        has_communicated: If not, and every rank raises in the block, the groups stay usable.
    """
    try:
        yield
    except Exception as error:
        if context is not None and _has_pipeline_on_gloo(context):
            groups = set(context._communicators.by_role.values())
            stage = context.layout.index(context.rank, "pp")
            propagation = ErrorPropagation(context._peers(), call, groups, stage)
            propagation.handle(error, has_communicated=has_communicated)
        raise


def _has_pipeline_on_gloo(context: ParallelContext) -> bool:
    group = context._communicators.by_role.get("pp")
    if group is None or not dist.is_initialized():
        return False
    backends = dist.get_backend_config(group)
    return "gloo" in backends and "nccl" not in backends
