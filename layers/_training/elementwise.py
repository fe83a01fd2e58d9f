"""Whether an optimiser updates each element on its own, so that a shard is as good as the whole."""

import re
import warnings
from typing import Any

import torch
from torch import nn, optim

from parallel_state import _torch_private

_ELEMENTWISE = (
    optim.ASGD,
    optim.SGD,
    optim.Adadelta,
    optim.Adagrad,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
    optim.SparseAdam,
)
# Optimisers that are known not to be element-wise, for a class that cannot be tried out.
_NAMES_OF_OTHERS = re.compile("adafactor|lamb|lars|lbfgs|muon|novograd|shampoo|soap", re.IGNORECASE)


def is_elementwise(optimizer: optim.Optimizer, group: dict[str, Any]) -> bool:
    """With the settings of `group`. A class that is not torch's is tried on a small matrix."""
    kind = type(optimizer)
    if kind not in _ELEMENTWISE:
        try:
            return torch.equal(_corner(kind, group, 1.0), _corner(kind, group, -3.0))
        except Exception:  # it needs more arguments, a GPU or other ranks
            pass
    return _NAMES_OF_OTHERS.search(kind.__name__) is None


def _corner(kind: Any, group: dict[str, Any], factor: float) -> torch.Tensor:
    """Step a matrix whose last row and column are scaled by `factor`, and return the rest of it.

    Under an element-wise optimiser, the result does not depend on `factor`.
    """
    with (
        torch.random.fork_rng(devices=[]),
        warnings.catch_warnings(),
        _torch_private.refusing_collectives(),
    ):
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        numbers = torch.randn(4, 8, 8, dtype=torch.float32, device="cpu")
        numbers[:, -1] *= factor
        numbers[:, :, -1] *= factor
        weight, *gradients = numbers
        matrix = nn.Parameter(weight)
        settings = {key: value for key, value in group.items() if key != "param_names"}
        trial = kind([{**settings, "params": [matrix], "lr": 0.1}])  # a warm-up may start at 0
        for gradient in gradients:
            matrix.grad = gradient
            trial.step()
    if not matrix.isfinite().all():
        raise ArithmeticError
    return matrix.detach()[:-1, :-1]
