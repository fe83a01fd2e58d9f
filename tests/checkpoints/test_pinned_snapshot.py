"""A snapshot from a GPU pins its own size, and only for as long as it lives."""

import weakref

import pytest
import torch
from torch import nn

from layers._checkpoint.catalog import Part
from layers._checkpoint.files.snapshot import release_snapshot, snapshot
from parallel_state._sharding import Box

pytestmark = pytest.mark.gpu


def copy_of(values, model):
    ((part,),) = snapshot([[Part("model", "weight", Box.covering(values.shape), values)]], model)
    return part.view


def test_it_is_pinned_outside_torchs_cache_and_is_freed():
    model = nn.Module()
    values = torch.arange(300_000.0, device="cuda")
    cached = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)
    copy = copy_of(values, model)
    assert torch.cuda.host_memory_stats().get("allocated_bytes.current", 0) == cached
    assert copy.is_pinned() and torch.equal(copy, values.cpu())

    storage = weakref.ref(copy.untyped_storage())
    release_snapshot(model)
    del copy
    assert storage() is None
    # The same addresses are likely to come again, and CUDA refuses to pin any twice.
    assert copy_of(values + 1, model).is_pinned()
