"""`MoE` beside transformers' blocks and megatron-core's layer, with the same weights."""

import pytest
import torch

import layers
from benchmarks.experts import copy_of_megatrons, megatron_layer
from tests.layer_tests.cases import assert_near, draw
from tests.ranks import on_ranks
from tests.training.common import start

SIZES = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 8}
# Their configuration, and our options.
FAMILIES = {
    "mixtral": ({"intermediate_size": 12, "num_local_experts": 8, "num_experts_per_tok": 2}, {}),
    "qwen3_moe": (
        {"moe_intermediate_size": 12, "num_experts": 8, "num_experts_per_tok": 3},
        {"top_k": 3, "normalize": False},
    ),
    "deepseek_v3": (
        {"moe_intermediate_size": 12, "n_routed_experts": 8, "num_experts_per_tok": 3}
        | {"n_group": 4, "topk_group": 2, "n_shared_experts": 2, "first_k_dense_replace": 0},
        {"top_k": 3, "score_function": "sigmoid", "scaling_factor": 2.5, "bias_update_rate": 0}
        | {"num_groups": 4, "group_top_k": 2, "shared_ffn_hidden_size": 24},
    ),
}
NAMES = {
    "router_weight": ["gate.weight"],
    "router_bias": ["gate.e_score_correction_bias"],
    "fc1_weight": ["experts.gate_up_proj"],
    "fc2_weight": ["experts.down_proj"],
    "shared_expert.fc1_weight": [f"shared_experts.{part}_proj.weight" for part in ("gate", "up")],
    "shared_expert.fc2_weight": ["shared_experts.down_proj.weight"],
}


@pytest.mark.parametrize("family", FAMILIES)
def test_outputs_and_gradients_match_transformers(family):
    from transformers import AutoConfig, AutoModelForCausalLM

    settings, options = FAMILIES[family]
    config = AutoConfig.for_model(family, num_hidden_layers=1, **SIZES, **settings)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    theirs = model.model.layers[0].mlp
    state = theirs.state_dict(keep_vars=True)
    for seed, tensor in enumerate(state.values()):
        tensor.data.copy_(draw(*tensor.shape, seed=seed) / 4)
    ours = layers.MoE(16, 12, 8, **options)
    ours.load_state_dict(
        {key: torch.cat([state[n] for n in NAMES[key]]) for key in ours.state_dict()}
    )

    x, twin = (draw(20, 2, 16, seed=50).float().requires_grad_() for _ in range(2))
    found, expected = ours(x), theirs(twin)
    for y in (found, expected):
        y.backward(draw(20, 2, 16, seed=51).float())
    assert_near(found, expected.detach().double(), 1e-5, "output")
    assert_near(x.grad, twin.grad.double(), 1e-5, "input")
    for key, parameter in ours.named_parameters():
        assert_near(
            parameter.grad, torch.cat([state[n].grad for n in NAMES[key]]).double(), 1e-5, key
        )


@on_ranks(2, timeout=300)
def test_outputs_and_gradients_match_megatrons_layer_with_its_losses(rank):
    start(ep=2)
    theirs = megatron_layer(16, 12, 4, aux_loss_coeff=0.5, z_loss_coeff=0.25)
    ours = copy_of_megatrons(theirs, aux_loss_coeff=0.5, z_loss_coeff=0.25)
    x, twin = (draw(10, 2, 16, seed=rank).float().requires_grad_() for _ in range(2))
    with layers.Balancer(ours).step(tokens=20):  # Megatron's losses are means over a rank's tokens
        found, (expected, _) = ours(x), theirs(twin)
    for y in (found, expected):
        y.backward(draw(10, 2, 16, seed=9).float())
    assert_near(found, expected.detach().double(), 1e-5, "output")
    assert_near(x.grad, twin.grad.double(), 1e-5, "input")
    assert_near(ours.router_weight.grad, theirs.router.weight.grad.double(), 1e-5, "router")
    for name in ("fc1", "fc2"):
        grads = [getattr(one, f"linear_{name}").weight.grad for one in theirs.experts.local_experts]
        assert_near(
            ours.get_parameter(f"{name}_weight").grad, torch.stack(grads).double(), 1e-5, name
        )
