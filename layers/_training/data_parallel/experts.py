"""Which experts' gradients `data_parallel` sums, and whether their tokens count once."""

import warnings

import torch

from parallel_state import LayoutWarning
from parallel_state._sharding import is_dtensor, is_expert

from ..._convert import is_converted_experts
from ..._index import Entry, ModelIndex
from ..._modules import Layer, MoE, declarations_of

_IS_SUMMED = "_is_summed_over_edp"  # an attribute of a parameter


def in_stacks(index: ModelIndex) -> list[Entry]:
    """The parameters of stacks: modules that hold all of a rank's experts, and run in every pass.

    A layer with an `expert_index` may be left out of a pass, so `GradientSync` sums it.
    """
    return [entry for entry in index.parameters if is_expert(entry.spec) and _is_stack(entry)]


def note_summed(parameters: list[torch.Tensor]) -> None:
    """Mark experts' parameters as summed by DDP. FSDP2's need no mark, as they are DTensors."""
    for parameter in parameters:
        vars(parameter)[_IS_SUMMED] = True


def is_summed(parameter: torch.Tensor) -> bool:
    """Whether DDP or FSDP2 sums the gradient of this parameter of an expert."""
    return is_dtensor(parameter) or _IS_SUMMED in vars(parameter)


def warn_of_repeated_tokens(index: ModelIndex, experts: list[Entry], stacklevel: int) -> None:
    """Warn if TP peers may send the same tokens to `experts` that the user dispatches to."""
    context = index.context
    dense = [
        e.module for e in index.entries if isinstance(e.module, Layer) and not is_expert(e.spec)
    ]
    holders = {entry.module for entry in experts}
    send_shares = all(isinstance(one, MoE) or is_converted_experts(one) for one in holders)
    if context is None or not dense or send_shares:
        return
    if any(getattr(module, "sequence_parallel", False) for module in dense):
        return
    if not set(context.members("tp")) <= set(context.members("etp")):
        warnings.warn(
            "Tensor-parallel peers hold different experts or copies of one, and without sequence "
            "parallelism they have the same tokens, which would count several times. Pass "
            "sequence_parallel=True, or dispatch only each peer's share of the tokens.",
            LayoutWarning,
            stacklevel=stacklevel + 1,
        )


def _is_stack(entry: Entry) -> bool:
    if isinstance(entry.module, Layer) and entry.module._config.expert_index is not None:
        return False
    return entry.key in declarations_of(entry.module)
