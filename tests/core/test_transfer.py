"""The transfer plan, beside slices of the whole tensor."""

import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st

from parallel_state._sharding import Box, plan_transfers

SHAPE = (5, 7)
WHOLE = torch.arange(1, 36).view(SHAPE)


@st.composite
def grids(draw):
    """Boxes that tile the tensor. Some may be empty."""
    spans = []
    for size in SHAPE:
        cuts = sorted(draw(st.lists(st.integers(0, size), max_size=3)))
        spans.append([(a, b - a) for a, b in itertools.pairwise([0, *cuts, size])])
    return [Box(*zip(*cell, strict=True)) for cell in itertools.product(*spans)]


@given(grids(), grids(), st.integers(1, 2))
def test_each_element_of_each_target_is_copied_once(sources, targets, replicas):
    sources *= replicas
    filled = [torch.zeros(box.sizes, dtype=WHOLE.dtype) for box in targets]
    for source, target, in_source, in_target in plan_transfers(sources, targets):
        assert in_source.numel > 0
        filled[target][in_target.slices] += WHOLE[sources[source].slices][in_source.slices]
    for box, found in zip(targets, filled, strict=True):
        assert torch.equal(found, WHOLE[box.slices])
