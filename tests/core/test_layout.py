import dataclasses
import itertools
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from parallel_state import ArgumentError, Layout, LayoutError, ShardSpec
from parallel_state._validation import ranges


@given(
    sizes=st.tuples(*[st.integers(1, 3)] * 4),
    order=st.permutations(["tp", "cp", "dp", "pp"]),
    data=st.data(),
)
def test_groups_are_slices_of_a_numpy_grid(sizes, order, data):
    size = dict(zip(order, sizes, strict=True))
    world = int(np.prod(sizes))
    # Experts as wide as what precedes the pipeline would change its stride; CP before PP does too.
    if (
        size["cp"] > 1
        and size["pp"] > 1
        and (order.index("cp") < order.index("pp")) != (order.index("dp") < order.index("pp"))
    ):
        with pytest.raises(LayoutError, match="Put 'pp' last"):
            Layout(world, tp=size["tp"], cp=size["cp"], pp=size["pp"], order="-".join(order))
        return
    layout = Layout(world, tp=size["tp"], cp=size["cp"], pp=size["pp"], order="-".join(order))
    axes = data.draw(st.lists(st.sampled_from(order), unique=True))
    grid = np.arange(world).reshape(sizes[::-1])
    inner = sorted(3 - order.index(axis) for axis in axes)
    rows = (
        np.moveaxis(grid, inner, range(4 - len(inner), 4)).reshape(-1, layout.size(*axes)).tolist()
    )
    assert [list(group) for group in layout.groups(*axes)] == rows
    for row in rows:
        for position, rank in enumerate(row):
            assert list(layout.ranks(rank, *axes)) == row and layout.index(rank, *axes) == position


def test_one_ranks_groups_cost_nothing_in_a_huge_world():
    tracemalloc.start()
    layout = Layout(2**40, tp=8, pp=4)
    pipeline = layout.ranks(2**39 + 5, "pp")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert pipeline == tuple(5 + stage * 2**38 for stage in range(4)) and peak < 100_000


def test_a_layout_is_an_immutable_value():
    layout = Layout(8, tp=2, order="TP-DP")
    assert (
        layout == Layout(np.int64(8), tp=2, etp=2, order="tp-dp-cp-ep-pp")
        and len({layout, Layout(8, tp=2, order="tp-dp")}) == 1
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        layout.tp = 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tp": 3}, "world_size=8 is not divisible by tp x cp x pp = 3 x 1 x 1 = 3"),
        ({"tp": 2, "ep": 8}, "etp x ep x pp = 2 x 8 x 1 = 16"),
        ({"tp": 0}, "tp=0"),
        ({"pp": 2.0}, "pp=2.0"),
        ({"cp": True}, "cp=True"),
        ({"vpp": 2}, "vpp=2 needs a pipeline"),
        ({"order": "tp-pp"}, "leaves out 'dp', but dp=8"),
        ({"order": "tpp-dp"}, "unknown axis 'tpp'. Did you mean"),
        ({"order": "tp-dp-tp"}, "twice"),
    ],
)
def test_a_bad_layout_names_the_value(arguments, message):
    with pytest.raises(LayoutError, match=message) as error:
        Layout(8, **arguments)
    assert isinstance(error.value, ValueError) and isinstance(error.value, RuntimeError)


def test_ranks_and_axes_outside_the_layout_are_refused():
    with pytest.raises(LayoutError, match="rank=8"):
        Layout(8).ranks(8, "tp")
    with pytest.raises(LayoutError, match="dense axes"):
        Layout(8).size("cp", "ep")


def test_a_box_must_fit():
    assert ShardSpec.box((4, 6), (4, 0), (0, 6)).local_shape == (0, 6)
    for offsets, sizes in [((3, 0), (2, 6)), ((0,), (4,)), ((-1, 0), (1, 1))]:
        with pytest.raises(ArgumentError):
            ShardSpec.box((4, 6), offsets, sizes)


def test_long_lists_print_as_ranges():
    assert ranges([9, 0, 1, 2, 3, 7]) == "0-3, 7, 9"
    assert ranges(range(3, 16384, 8)) == "3-16379 step 8"
    assert ranges(itertools.accumulate(range(2, 200))).endswith("and 186 more")


def test_layout_needs_no_torch():
    code = (
        "import sys, parallel_state as ps; ps.Layout(8, tp=2).ranks(3, 'dp'); sys.exit('torch' in "
        "sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
