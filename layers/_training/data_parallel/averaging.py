"""The warning for a wrapper that averages gradients, where our losses need their sum.

Replicas stay equal under an average too, and it is right for a mean loss. So this is no error.
"""

import warnings
import weakref

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from parallel_state import LayoutWarning, _torch_private

from .ddp import sums_gradients

_checked: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # the first chunk of each model


def warn_of_averaging(chunks: list[nn.Module], *, with_ddp: bool, stacklevel: int) -> None:
    """Warn, once for each model, if FSDP2 or (`with_ddp`) DDP averages its gradients.

    Call this after the collectives, since a filter may turn the warning into an error.
    """
    if chunks[0] in _checked:
        return
    _checked.add(chunks[0])
    modules = [module for chunk in chunks for module in chunk.modules()]
    wrappers = [module for module in modules if isinstance(module, DistributedDataParallel)]
    if any(map(_torch_private.averages_gradients, _torch_private.fsdp_units(modules))):
        message = (
            "fully_shard() averages the gradients along dp, but a loss that is divided by the "
            "tokens of the global batch needs their sum. Use data_parallel(fsdp=True, units=...). "
            "If the average is meant, say so with set_gradient_divide_factor()."
        )
    elif with_ddp and any(
        one.process_group.size() > 1 and not sums_gradients(one) for one in wrappers
    ):
        message = (
            "DistributedDataParallel averages the gradients along dp, but Pipeline sums the loss. "
            "Use data_parallel()."
        )
    else:
        return
    warnings.warn(message, LayoutWarning, stacklevel=stacklevel + 1)
