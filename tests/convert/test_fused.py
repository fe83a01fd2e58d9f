"""Which norms and MLPs become our fused ones, and what they keep."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import layers
from layers._convert import is_fused

from .common import (
    GatedMlp,
)


class Clamped(GatedMlp):
    def forward(self, x):
        return self.w2(F.silu(self.w1(x).clamp(max=7)) * self.w3(x))


class ExactGelu(GatedMlp):
    def forward(self, x):
        return self.w2(F.gelu(self.w1(x)) * self.w3(x))


class DropsInTraining(GatedMlp):
    def forward(self, x):
        return F.dropout(super().forward(x), 0.1, self.training)


@pytest.mark.parametrize("kind", [GatedMlp, Clamped, ExactGelu, DropsInTraining])
def test_an_mlp_is_fused_only_if_it_computes_the_same(kind):
    model = kind(8).eval()
    state = torch.get_rng_state()
    converted = layers.parallelize(copy.deepcopy(model))
    assert torch.equal(torch.get_rng_state(), state)
    assert is_fused(converted.w1) == (kind is GatedMlp)
    x = 10 * torch.randn(2, 3, 8)
    torch.testing.assert_close(converted(x), model(x))


class Norm(nn.Module):
    def __init__(self, offset, centres):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8))
        self.eps, self.offset, self.centres = 1e-6, offset, centres

    def forward(self, x):
        x = x - x.mean(-1, keepdim=True) if self.centres else x
        return (
            x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt() * (self.weight + self.offset)
        )


@pytest.mark.parametrize(("offset", "centres"), [(0, False), (1, False), (2, False), (0, True)])
def test_a_norm_is_fused_only_if_it_computes_the_same(offset, centres):
    model = Norm(offset, centres)
    x = torch.randn(2, 3, 8)
    y = layers.parallelize(copy.deepcopy(model))(x)
    torch.testing.assert_close(y, model(x))
    is_ours = y.grad_fn.name() != "MulBackward0"
    assert is_ours == (offset < 2 and not centres)


def test_a_fusion_keeps_hooks_and_a_norms_own_dtype():
    class Gated(GatedMlp):
        def forward(self, x):
            return self.w2(self.activation(self.w1(x)) * self.w3(x))

    class Norm(nn.RMSNorm):
        def forward(self, x):
            return F.rms_norm(x, (4,), eps=self.eps).to(self.weight.dtype) * self.weight

    model = nn.Sequential(Norm(4, eps=1e-5), Gated(4)).bfloat16()
    model[1].activation = nn.SiLU()
    assert is_fused(layers.parallelize(model)[1].w1)
    seen = []
    for register in (
        model[1].activation.register_forward_hook,
        model[1].w2.register_full_backward_hook,
    ):
        with register(lambda module, *_: seen.append(module)):
            model(torch.randn(2, 3, 4)).sum().backward()
    assert seen == [model[1].activation, model[1].w2]
