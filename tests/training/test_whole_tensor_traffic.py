"""What `WholeTensorOptimizer` sends, and that its broadcasts reach every replica."""

import cProfile
from contextlib import suppress
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import layers
import parallel_state as ps
from layers._training.optim.whole_tensor import masters, plan
from parallel_state._peers import Peers
from tests.marks import slow
from tests.ranks import fake_world, on_ranks, run_ranks
from tests.training.common import CLOSE, alone, backward, gpt, place_in, start

SIDE = 128
MATRIX_BYTES = SIDE * SIDE * 4


class Traffic(TorchDispatchMode):
    """The bytes that this rank sends. In a ring, it forwards a broadcast's buffer once."""

    TIMES = {"send": 1, "recv_": 0, "broadcast_": 1, "allreduce_": 2}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.sent = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "c10d":
            times = self.TIMES[function.overloadpacket.__name__]
            self.sent += times * sum(tensor.nbytes for tensor in args[0])
        return function(*args, **kwargs or {})


class Stack(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(experts // place_in("ep")[1], SIDE, SIDE))
        layers.declare(self, "weight", expert_dim=0)


def matrices(kind, count):
    if kind == "experts":
        return nn.Sequential(Stack(count))
    options = {"bias": False, "parallel_mode": kind, "init_method": nn.init.zeros_}
    return nn.Sequential(*(layers.Linear(SIDE, SIDE, name=f"{n}", **options) for n in range(count)))


class Described(Exception):
    """A rank has said what it holds."""


def steps_in_a_fake_world(sizes, fsdp, kind, count, ranks):
    """For each of `ranks`, the bytes that its step sends, and the bytes in each of its batches."""
    world = 64 * sizes.get("tp", 1)
    holdings = []

    def build(rank, all_gather):
        ps.destroy_model_parallel()
        fake_world(rank, world)
        start(**sizes)
        model = matrices(kind, count)
        if fsdp:  # DDP leaves the parameters as they are
            layers.data_parallel(model, fsdp=True)
        with mock.patch.object(Peers, "all_gather", all_gather):
            return model, layers.WholeTensorOptimizer(model, torch.optim.SGD)

    def describe(_peers, own):
        holdings.append(own)
        raise Described

    for rank in range(world):
        with suppress(Described):
            build(rank, describe)
    for rank in ranks:
        model, whole = build(rank, lambda *_: holdings)
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        batch = torch.distributed.batch_isend_irecv
        with mock.patch("torch.distributed.batch_isend_irecv", wraps=batch) as spy, Traffic() as it:
            whole.step()
        yield it.sent, [sum(op.tensor.nbytes for op in call.args[0]) for call in spy.mock_calls]


@pytest.mark.parametrize(
    ("sizes", "fsdp", "kind", "count"),
    [
        ({}, False, None, 1),
        ({}, False, None, 70),
        ({}, True, None, 1),
        slow({}, True, None, 70),
        ({"instances": 8}, True, None, 2),
        ({"tp": 2}, False, "column", 2),
        slow({"tp": 2}, True, "row", 2),
        slow({"tp": 4, "instances": 4}, True, None, 1),
        ({"ep": 2}, False, "experts", 2),
        slow({"ep": 8}, True, "experts", 72),
    ],
    ids=str,
)
def test_no_rank_of_64_replicas_sends_twice_the_models_bytes(sizes, fsdp, kind, count):
    def body(_):
        plan.BUCKET_ELEMENTS = masters.BUCKET_ELEMENTS = SIDE * SIDE
        # The first ranks own the most, and the others only pass on.
        steps = list(steps_in_a_fake_world(sizes, fsdp, kind, count, ranks=(0, 1, 2, 63)))
        sent = [sent for sent, _ in steps]
        assert 0 < max(sent) <= 2 * count * MATRIX_BYTES
        for _, batches in steps:
            assert len(batches) <= 4  # to the owners and back, for up to two matrices of each
            assert max(batches, default=0) <= 6 * MATRIX_BYTES
        return max(sent) / (count * MATRIX_BYTES)

    print(f"{run_ranks(1, body, backend=None)[0]:.2f}")  # for the manual


def test_a_bucket_has_one_large_matrix_of_every_owner():
    side = 2**13
    rows = side // 8
    by_rank = [
        {
            f"{n}": (
                f"{n}",
                0,
                False,
                [side, side],
                None,
                [([rank * rows, 0], [rows, side], [0, 0])],
            )
            for n in range(16)
        }
        for rank in range(8)
    ]
    units = plan.OwnerPlanner(rank=0).plan(by_rank, groups={})
    found = sorted((unit.bucket, unit.owner) for unit in units)
    assert found == [(bucket, owner) for bucket in range(2) for owner in range(8)]


def test_a_rank_that_holds_all_matrices_sends_two_at_a_time():
    shape = [2**13, 2**13]
    pieces = [[([0, 0], shape, [0, 0])], *[[]] * 7]
    by_rank = [{f"{n}": (f"{n}", 0, False, shape, None, own) for n in range(8)} for own in pieces]
    units = plan.OwnerPlanner(rank=0).plan(by_rank, groups={})
    assert [unit.bucket for unit in units if unit.owner] == [0, 0, 1, 1, 2, 2, 3]


@on_ranks(8, timeout=240)
def test_every_replica_gets_the_weights_of_one_process(rank):
    def train(make, wrapper, options):
        model = layers.data_parallel(gpt(1, **options), **wrapper)
        sgd = make(model)
        for step in range(2):
            backward(model, step)
            sgd.step()
            sgd.zero_grad()
        layers.check_replicas(model)
        return layers.full_state_dict(model)

    def whole(model):
        return layers.WholeTensorOptimizer(model, torch.optim.SGD, lr=0.1, momentum=0.9)

    def plain(model):
        return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    plan.BUCKET_ELEMENTS = masters.BUCKET_ELEMENTS = 300
    for sizes, wrapper, options in [
        ({"tp": 2, "ep": 2}, {}, {"moe": {"num_experts": 4}}),
        ({"tp": 2, "instances": 2}, {"fsdp": True}, {}),  # the norms need two broadcasts
    ]:
        start(**sizes)
        expected = alone(train, plain, {}, options)
        torch.testing.assert_close(train(whole, wrapper, options), expected, **CLOSE)


def test_building_takes_as_many_calls_for_each_group_however_many_there_are():
    def calls(count):
        model = torch.nn.ParameterList(torch.ones(2, 2) for _ in range(count))
        groups = [{"params": [one], "lr": 1 / n} for n, one in enumerate(model, 1)]
        with cProfile.Profile() as profile:
            layers.WholeTensorOptimizer(model, torch.optim.Muon, groups)
        return sum(entry.callcount for entry in profile.getstats())

    calls(1)  # which imports
    assert calls(400) < 11 * calls(40)


def test_a_parameter_in_two_groups_is_refused():
    model = torch.nn.ParameterList(torch.ones(2, 2) for _ in range(2))
    groups = [{"params": [model[n]]} for n in (0, 1, 1)]
    with pytest.raises(ValueError, match="more than one parameter group: 1 and 2"):
        layers.WholeTensorOptimizer(model, torch.optim.SGD, groups)
