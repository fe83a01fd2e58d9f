"""A norm and an MLP, forward and backward, at TP 2."""

from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import layers
import parallel_state as ps

from .harness import Row, megatron, on_ranks, race, versus


def run() -> Iterator[Row]:
    times = on_ranks(2, _measure, 64, 128, 300, 5)
    yield versus("TP 2 norm and MLP step, 64 x 128", times, "Megatron", 1.05)
    yield versus("TP 2 norm and MLP step, 64 x 128", times, "DTensor", 1.8)
    times = on_ranks(2, _measure, 512, 1024, 40, 1)
    yield versus(
        "TP 2 norm and MLP step, 512 x 1,024",
        times,
        min(("Megatron", "DTensor"), key=times.__getitem__),
        1,
    )


def _measure(tokens: int, hidden: int, rounds: int, calls: int) -> dict[str, float]:
    context = ps.initialize_model_parallel(2)
    plain = nn.Sequential(
        nn.LayerNorm(hidden),
        nn.Linear(hidden, 4 * hidden),
        nn.GELU("tanh"),
        nn.Linear(4 * hidden, hidden),
    )
    models = {
        "ours": layers.LayerNormMLP(hidden, 4 * hidden, set_parallel_mode=True),
        "Megatron": _MegatronMLP(hidden),
        "DTensor": parallelize_module(
            plain, context.device_mesh("tp"), {"1": ColwiseParallel(), "3": RowwiseParallel()}
        ),
    }
    x = torch.randn(tokens, 1, hidden, requires_grad=True)
    grad = torch.randn(tokens, 1, hidden)

    def step_of(model: nn.Module) -> Callable[[], None]:
        leaves = [x, *model.parameters()]

        def step() -> None:
            (model(x) + x).backward(grad)  # the residual makes DTensor wait for its result
            for leaf in leaves:
                leaf.grad = None

        return step

    return race(
        {name: step_of(model) for name, model in models.items()}, rounds, calls, dist.barrier
    )


class _MegatronMLP(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        megatron().initialize_model_parallel(2)
        config = megatron("model_parallel_config").ModelParallelConfig(
            tensor_model_parallel_size=2, use_cpu_initialization=True
        )
        common = {
            "config": config,
            "init_method": lambda w: nn.init.normal_(w, std=0.023),
            "bias": True,
            "skip_bias_add": False,
        }
        self.norm = nn.LayerNorm(hidden)
        self.activation = nn.GELU("tanh")
        self.up = megatron("tensor_parallel").ColumnParallelLinear(hidden, 4 * hidden, **common)
        self.down = megatron("tensor_parallel").RowParallelLinear(
            4 * hidden, hidden, input_is_parallel=True, **common
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(self.activation(self.up(self.norm(x))[0]))[0]
