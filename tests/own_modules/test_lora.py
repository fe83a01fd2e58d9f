"""The manual's LoRA layer, beside the formula in plain torch."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import layers
import parallel_state as ps
from layers import mappings
from tests.architecture.sources import ROOT
from tests.layer_tests.cases import draw
from tests.ranks import on_ranks

PAGE = (ROOT / "docs/your-own-model.md").read_text()
BLOCKS = re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
(EXAMPLE,) = (code for code in BLOCKS if "class LoRA" in code)


def names_of(code):
    names = {"__name__": "example"}
    exec(code, names)
    return names


def dense_step(weights, x):
    """The gradient norm, and the weights after one clipped step of SGD."""

    def lora(x, name):
        update = weights[f"{name}.lora_up"] @ weights[f"{name}.lora_down"]
        return F.linear(x, weights[f"{name}.weight"] + update, weights[f"{name}.bias"])

    weights = {name: w.clone().requires_grad_("lora" in name) for name, w in weights.items()}
    lora(F.gelu(lora(x, "fc1")), "fc2").square().sum().backward()
    norm = nn.utils.clip_grad_norm_(weights.values(), 0.1)
    torch.optim.SGD(weights.values(), lr=1.0).step()
    return norm, weights


@pytest.mark.parametrize("sequence_parallel", [False, True])
@on_ranks(2)
def test_it_takes_the_step_of_the_formula(rank, sequence_parallel):
    lora = names_of(EXAMPLE)["LoRA"]
    torch.set_default_dtype(torch.float64)
    ps.initialize_model_parallel(tensor_model_parallel_size=2)
    split = {"sequence_parallel": sequence_parallel}
    options = {"rank": 3, "dropout": 0.0, "up_init": layers.normal_init(0.5)}
    model = nn.Sequential(
        lora(layers.Linear(6, 8, parallel_mode="column", name="fc1", **split), **options),
        nn.GELU(),
        lora(layers.Linear(8, 6, parallel_mode="row", name="fc2", **split), **options),
    )
    x = draw(4, 2, 6)
    expected_norm, expected = dense_step(layers.full_state_dict(model), x)

    own = mappings.scatter_to_sequence_parallel_region(x) if sequence_parallel else x
    model(own).square().sum().backward()
    norm = layers.clip_grad_norm_(model, 0.1)
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    layers.check_replicas(model)
    assert norm > 0.1
    torch.testing.assert_close(norm, expected_norm)
    torch.testing.assert_close(layers.full_state_dict(model), expected)


@on_ranks(2)
def test_verify_names_the_gradient_if_partial_grad_is_left_out(rank):
    faulty = names_of(EXAMPLE.replace("partial_grad=split_tokens, ", ""))
    ps.initialize_model_parallel(tensor_model_parallel_size=2)
    with pytest.raises(ps.AgreementError, match=r"first difference: +the gradient of fc2\.lora_up"):
        layers.verify(faulty["build"], faulty["run"])
