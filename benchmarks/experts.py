"""A mixture of experts at EP 2 beside megatron-core's, forward and backward."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

import layers
import parallel_state as ps

from .harness import Row, duration, megatron, on_ranks, race, versus, without_cuda

_HIDDEN = 128
_FFN = 256
_TOKENS = 1_024  # on each rank


def run() -> Iterator[Row]:
    for experts in (8, 64):
        times = on_ranks(2, _beside_megatron, experts)
        yield versus(f"MoE at EP 2, {experts} experts", times, "Megatron", 1.2)
    times = on_ranks(2, _growth)
    base = times["base"]
    for work in ("with 56 more experts, all idle", "with 4 times the tokens"):
        peer = f"8 experts: {duration(base)}"
        yield Row(f"... {work}", duration(times[work]), peer, base / times[work])


def megatron_layer(
    hidden: int, ffn: int, experts: int, aux_loss_coeff: float = 0, z_loss_coeff: float = 0
) -> Any:
    """Its `MoELayer` on the current context, with what it asks of CUDA taken out."""
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    without_cuda()
    vars(megatron("transformer.moe.moe_utils"))["te_general_gemm"] = None
    vars(megatron("transformer.moe.token_dispatcher"))["maybe_move_tensor_to_cpu"] = _on_the_host
    ep = ps.get_expert_model_parallel_world_size()
    megatron().initialize_model_parallel(expert_model_parallel_size=ep)

    config = megatron("transformer").TransformerConfig(
        num_layers=1,
        hidden_size=hidden,
        num_attention_heads=1,
        ffn_hidden_size=ffn,
        num_moe_experts=experts,
        expert_model_parallel_size=ep,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        use_cpu_initialization=True,
        moe_token_dispatcher_type="alltoall",
        moe_router_topk=2,
        moe_router_load_balancing_type="seq_aux_loss" if aux_loss_coeff else "none",
        moe_aux_loss_coeff=aux_loss_coeff,
        moe_z_loss_coeff=z_loss_coeff or None,
    )
    specs = megatron("models.gpt.moe_module_specs")
    spec = specs.get_moe_module_spec(use_te=False, num_experts=experts)
    torch.manual_seed(0)  # for one router on all ranks
    layer = spec.module(config, spec.submodules, layer_number=1)
    torch.manual_seed(1 + dist.get_rank())
    for parameter in layer.experts.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    return layer


@torch.no_grad()
def copy_of_megatrons(theirs: Any, **options: Any) -> layers.MoE:
    config = theirs.config
    ours = layers.MoE(config.hidden_size, config.ffn_hidden_size, config.num_moe_experts, **options)
    ours.router_weight.copy_(theirs.router.weight)
    for index, expert in enumerate(theirs.experts.local_experts):
        ours.fc1_weight[index] = expert.linear_fc1.weight
        ours.fc2_weight[index] = expert.linear_fc2.weight
    return ours


def _on_the_host(x: Any, as_numpy: bool = False, **_: Any) -> Any:
    return x.numpy() if as_numpy and torch.is_tensor(x) else x


def _step(layer: Any, x: torch.Tensor) -> torch.Tensor:
    result = layer(x)
    y = result[0] if isinstance(result, tuple) else result
    torch.autograd.grad(y, [x, *layer.parameters()], x.detach())
    return y


def _beside_megatron(experts: int) -> dict[str, float]:
    ps.initialize_model_parallel(expert_model_parallel_size=2)
    theirs = megatron_layer(_HIDDEN, _FFN, experts)
    x = torch.randn(_TOKENS, 1, _HIDDEN, requires_grad=True)
    steps = {
        "ours": partial(_step, copy_of_megatrons(theirs), x),
        "Megatron": partial(_step, theirs, x),
    }
    torch.testing.assert_close(*(step() for step in steps.values()), rtol=0, atol=1e-4)
    return race(steps, 40, wait=dist.barrier)


def _growth() -> dict[str, float]:
    ps.initialize_model_parallel(expert_model_parallel_size=2)

    def step(experts: int, tokens: int) -> Callable[[], object]:
        layer = layers.MoE(_HIDDEN, _FFN, experts, bias_update_rate=0)
        layer.get_buffer("router_bias")[:: experts // 8] = 9  # eight experts get every token
        return partial(_step, layer, torch.randn(tokens, 1, _HIDDEN, requires_grad=True))

    steps = {
        "base": step(8, _TOKENS),
        "with 56 more experts, all idle": step(64, _TOKENS),
        "with 4 times the tokens": step(8, 4 * _TOKENS),
    }
    return race(steps, 40, wait=dist.barrier)
