"""Which ranks stand for a job, and the rule about the order of groups. Neither needs the stub."""

import itertools
import random

import pytest

from parallel_state import Layout
from parallel_state_cli._dry_run.choice import choose_ranks
from parallel_state_cli._dry_run.messages import Channel, RankOperation
from parallel_state_cli._dry_run.order import LaunchOrder
from parallel_state_cli._dry_run.recording import Membership


@pytest.mark.parametrize("order", ["tp-cp-ep-dp-pp", "tp-pp-cp-ep-dp", "pp-tp-cp-ep-dp"])
@pytest.mark.parametrize("sends_on", ["named", "unnamed", "world"])
def test_whole_pipelines_run_with_a_neighbour_on_each_axis(order, sends_on):
    layout = Layout(512, tp=8, pp=4, cp=2, order=order)
    groups = [Membership("world", tuple(range(512)))]
    groups += [Membership("unnamed", layout.ranks(0, axis)) for axis in ("tp", "cp", "dp")]
    if sends_on != "world":
        groups.append(Membership("mesh_pp" if sends_on == "named" else "", layout.ranks(0, "pp")))
    next_stage = None if sends_on == "named" else layout.ranks(0, "pp")[1]
    firsts = 0, *(layout.ranks(0, axis)[1] for axis in ("tp", "cp", "dp"))
    expected = sorted(rank for first in firsts for rank in layout.ranks(first, "pp"))
    assert choose_ranks(groups, next_stage, [], 512, most=64) == expected
    assert set(layout.ranks(0, "pp")) < set(
        few := choose_ranks(groups, next_stage, [], 512, most=11)
    )
    assert len(few) == 8


def test_a_ring_of_all_ranks_is_no_pipeline():
    assert choose_ranks([Membership("world", tuple(range(512)))], 1, [], 512, most=64) == [0, 1, 8]


def test_a_ring_on_a_named_axis_is_none_either():
    groups = [Membership("mesh_cp", tuple(range(8))), Membership("mesh_dp", (0, 8, 16, 24))]
    assert choose_ranks(groups, 1, [], 32, most=64) == [0, 1, 8]


def test_a_broadcasts_root_runs_and_so_does_a_second_host():
    assert choose_ranks([], None, [3], 512, most=64) == [0, 3, 8]


def has_common_order(orders):
    groups = {group for order in orders.values() for group in order}
    return any(
        all([group for group in common if rank in group] == order for rank, order in orders.items())
        for common in itertools.permutations(groups)
    )


def test_an_order_is_refused_exactly_if_no_common_one_exists():
    draw, outcomes = random.Random(0), set()
    for _ in range(300):
        groups = draw.sample([*itertools.combinations(range(4), 2), (0, 1, 2)], 4)
        own = {rank: [group for group in groups if rank in group] for rank in range(4)}
        orders = {rank: draw.sample(some, len(some)) for rank, some in own.items()}
        turns = [rank for rank, order in orders.items() for _ in order]
        left, checker = {rank: iter(one) for rank, one in orders.items()}, LaunchOrder()
        calls = [(rank, next(left[rank])) for rank in draw.sample(turns, len(turns))]
        is_refused = any(
            checker.add(rank, RankOperation((Channel(str(group), 0), 1), group, "", "", "", {}))
            for rank, group in calls
        )
        assert is_refused != has_common_order(orders), orders
        outcomes.add(is_refused)
    assert outcomes == {False, True}
