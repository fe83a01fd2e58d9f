"""The context-parallel groups of the attention layers, and their base class `AttentionBase`."""

from dataclasses import replace
from datetime import timedelta

import torch
import torch.distributed as dist

from parallel_state import AgreementError, ArgumentError, LayoutError
from parallel_state._groups import Coordinates
from parallel_state._peers import Peers
from parallel_state._validation import one_of

from ..._ops import CP_COMM_TYPES, Cut, Packing
from ..base import Layer
from ..te_keywords import check_keywords

_Group = dist.ProcessGroup | None
_COMPARISON_TIMEOUT = timedelta(seconds=20)


class AttentionBase(Layer):
    """The base class of a layer that is, or holds, a `DotProductAttention`."""

    cp_comm_type: str | None  # only a `DotProductAttention` has it

    def set_context_parallel_group(
        self,
        cp_group: dist.ProcessGroup | list[dist.ProcessGroup] | None,
        cp_global_ranks: list[int] | None = None,
        cp_stream: object = None,
        cp_comm_type: str = "p2p",
        **options: object,
    ) -> None:
        """Turn context parallelism on, as in Transformer Engine. With a context it is on already.

        Args:
            cp_group: It must be the context's, or for "a2a+p2p" its two hierarchical groups. A
                layer with no context takes it, and `split_sequence` then needs it too.
            cp_global_ranks, cp_stream: Unused.
            cp_comm_type: As for `DotProductAttention`.
            options: Transformer Engine's other keywords. One that turns a feature on is refused.
        """
        strategy = options.pop("load_balancing_strategy", None)
        if getattr(strategy, "name", strategy) not in (None, "DUAL_CHUNK_SWAP"):
            options["load_balancing_strategy"] = strategy
        check_keywords(self.set_context_parallel_group, options)
        one_of("cp_comm_type", cp_comm_type, CP_COMM_TYPES)
        if cp_group is None and (ranks := self._config.coordinates.sizes["cp"]) > 1:
            raise LayoutError(
                f"{self._label} splits its sequences over cp={ranks}, and cannot stop. For whole "
                "sequences, build the model under a context with cp=1."
            )
        # An attention may be inside a wrapper, or have been built apart with its own coordinates.
        for module in self.modules():
            if isinstance(module, AttentionBase):
                take_cp_group(module._config.coordinates, cp_group)
                if hasattr(module, "cp_comm_type"):
                    module.cp_comm_type = cp_comm_type

    def _check_encoder_output(self, given: object, argument: str, kind: str, wanted: str) -> None:
        """Require an `encoder_output` if the layer's `kind` is `wanted`, and else refuse one."""
        if (given is None) == (kind == wanted):
            fix = "Pass it." if given is None else f"Build it with {argument}={wanted!r}."
            raise ArgumentError(
                f"{self._label} has {argument}={kind!r}, but encoder_output is what "
                f"cross-attention takes its keys from, and it alone. {fix}"
            )

    def _require_cut(self, x: torch.Tensor, length: int, packing: Packing | None) -> None:
        """Refuse `x`, a part of `length` tokens, if it was not split as the boundaries say."""
        cuts = None if packing is None else packing.cuts
        Cut(length, self._config.coordinates.sizes["cp"], cuts).require_of(x, self._label)


def take_cp_group(coordinates: Coordinates, given: _Group | list[dist.ProcessGroup]) -> None:
    if isinstance(given, list | tuple):
        for level, group in enumerate(given):
            coordinates.take_group("cp_group", f"hcp_{level}", group)
    elif given is not None:
        coordinates.take_group("cp_group", "cp", given)


def groups_for(cp_comm_type: str | None, coordinates: Coordinates) -> tuple[_Group, _Group]:
    """The group that exchanges heads, and the one that then exchanges keys. None is no exchange."""
    whole = coordinates.group("cp")
    if cp_comm_type == "a2a":
        return whole, None
    context = coordinates.context
    if cp_comm_type != "a2a+p2p" or whole is None:
        return None, whole
    levels = [] if context is None else [name for name in context.roles if "hcp_" in name]
    if context is None or len(levels) != 2:
        raise LayoutError(
            f"cp_comm_type='a2a+p2p' needs two levels of context-parallel groups, but there are "
            f"{len(levels)}. Pass hierarchical_context_parallel_sizes=[all-to-all ranks, ring "
            "ranks] to initialize_model_parallel()."
        )
    inner = context.group("hcp_0")
    outer = context.group("hcp_1")
    return inner if inner.size() > 1 else None, outer if outer.size() > 1 else None


def require_same_cp_comm_type(cp_comm_type: str, group: dist.ProcessGroup, label: str) -> None:
    """Raise if the ranks differ in `cp_comm_type`, which would hang them in different collectives.

    They compare through the store. An absent rank is no fault: it may run the layer compiled,
    where it cannot compare.
    """
    peers = Peers.of(group)
    peers = replace(peers, scope=f"attention of {peers.scope}", timeout=_COMPARISON_TIMEOUT)
    try:
        peers.agree("Context-parallel attention", {"cp_comm_type": cp_comm_type})
    except AgreementError as error:
        if "cp_comm_type" in str(error):
            raise AgreementError(f"{label}: {error}") from None


def require_divisible_heads(heads: int, ranks: int) -> None:
    if heads % ranks:
        raise LayoutError(
            f"An all-to-all cannot share this rank's {heads} attention heads among {ranks} "
            "context-parallel ranks. Use cp_comm_type='p2p' (--cp-comm p2p), or 'a2a+p2p' with a "
            f"first level that divides {heads}."
        )
