"""Training loops for the audit's tests, and the error that they expect."""

from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch.optim import SGD

import layers
import parallel_state as ps
from tests.training.common import (
    backward,
    mean_loss,
    microbatches,
)


@contextmanager
def finding(check, pattern):
    """The block raises the audit's error, with the same text on every rank."""
    with pytest.raises(ps.AgreementError, match=pattern) as caught:
        yield
    assert f'parallel_state.allow("{check}")' in str(caught.value)
    texts = [None] * dist.get_world_size()
    dist.all_gather_object(texts, str(caught.value))
    assert len(set(texts)) == 1


def train(model, passes=None, steps=4, optimizer=None):
    """A loop with no call that all ranks make."""
    optimizer = optimizer or SGD(model.parameters(), 0.1)
    for step in range(steps):
        (passes or backward_of(model))(step)
        optimizer.step()
        optimizer.zero_grad()


def backward_of(model):
    return lambda step: backward(model, step)


def pipeline_of(model):
    pipeline = layers.Pipeline(model, mean_loss, microbatches=2)
    return lambda step: pipeline.step(*microbatches(step, 2))


def with_gradients(model):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    return model


def mlp(name="mlp", **options):
    return layers.LayerNormMLP(8, 16, set_parallel_mode=True, name=name, **options)
