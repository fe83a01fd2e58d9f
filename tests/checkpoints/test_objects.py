"""State that is no shard: `extra`, modules' extra state and buffers. And masters, and odd views."""

import json
import random
import warnings
from collections import Counter, OrderedDict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import layers
import parallel_state as ps
from tests.checkpoints.models import assert_same, layout
from tests.ranks import on_ranks

# Two DP ranks saved it from `Counting(rank)`, with `extra_of(rank)`. Never write it again.
STORED = Path(__file__).parent / "format_1_objects"


class HasCount:
    count = None

    def get_extra_state(self):
        return self.count

    def set_extra_state(self, state):
        self.count = state


class Counting(HasCount, nn.Module):
    def __init__(self, count=None):
        super().__init__()
        self.count = count


class CountingLinear(HasCount, layers.Linear):
    pass


def extra_of(rank):
    return {
        "generator": torch.arange(5, dtype=torch.uint8) + rank,
        "tensors": [torch.tensor(1.5, dtype=torch.bfloat16), torch.empty(0, 2), torch.eye(2).T > 0],
        "arrays": (np.arange(6, dtype=np.uint32).reshape(2, 3).T, np.float32(2), np.zeros(0)),
        (1, "key"): {3, 4},
        "bytes": [b"", b"\0\xff", bytearray(b"a")],
        "others": [Counter([1, 1]), OrderedDict(b=1, a=None), deque([1], 3), frozenset("a")],
        "torch": [torch.Size([2]), torch.float16, float("-inf"), 2**70],
    }


def test_extra_comes_back_with_its_tensors_and_types(tmp_path):
    extra = extra_of(0) | {"python": random.getstate()}
    pending = layers.save_checkpoint(tmp_path, nn.Linear(2, 2), extra=extra, blocking=False)
    expected = repr(extra)
    extra["generator"] += 1
    pending.wait()
    assert repr(layers.load_checkpoint(tmp_path, nn.Linear(2, 2))) == expected


def test_plain_json_stays_in_the_manifest_alone(tmp_path):
    layers.save_checkpoint(tmp_path, nn.Linear(2, 2), extra={"step": [1, 2.5]})
    fields = json.loads((tmp_path / "manifest.json").read_text())
    assert (fields["version"], fields["extra"], fields["objects"]) == (1, {"step": [1, 2.5]}, {})


@on_ranks(2)
def test_the_stored_example_loads(rank):
    with layout(2):
        model = Counting()
        assert repr(layers.load_checkpoint(STORED, model)) == repr(extra_of(rank))
        assert model.count == rank


@on_ranks(4)
def test_each_rank_gets_its_own_extra_wherever_the_layout_has_one_for_it(rank, tmp_path):
    warnings.simplefilter("error", UserWarning)
    with layout(4, tp=2):
        model = nn.Linear(2, 2)
        layers.load_full_state_dict(model, layers.full_state_dict(model))
        layers.save_checkpoint(tmp_path / "rank", model, extra=extra_of(rank))
        layers.save_checkpoint(tmp_path / "replica", model, extra=ps.get_data_parallel_rank())
        assert repr(layers.load_checkpoint(tmp_path / "rank", model)) == repr(extra_of(rank))
    with layout(4, cp=2):
        assert layers.load_checkpoint(tmp_path / "replica", model) == ps.get_data_parallel_rank()
        with pytest.warns(match="extra differs between the ranks of tp=2 and dp=2"):
            assert repr(layers.load_checkpoint(tmp_path / "rank", model)) == repr(extra_of(0))


@on_ranks(2)
def test_extra_state_of_modules_goes_by_every_route_to_other_layouts(rank, tmp_path):
    def blocks(numbers, is_trained):
        """A stage numbers them from 0, and only the layers inside have names."""
        model = nn.Sequential(*(Counting() for _ in numbers))
        for block, number in zip(model, numbers, strict=True):
            block.linear = CountingLinear(2, 2, name=f"{number}.linear")
            if is_trained:
                block.count = {"seen": (number, torch.ones(2) * number)}
                block.linear.count = 10 + number
        return model

    def counts(model):
        return repr([(block.count, block.linear.count) for block in model])

    with ps.use(ps.ParallelContext.offline(ps.Layout(1), 0)):
        expected, alone = blocks([0, 1], True), blocks([0, 1], False)
    with layout(2, pp=2):
        source, staged = blocks([rank], True), blocks([rank], False)
        layers.save_checkpoint(tmp_path, source)
        whole = layers.full_state_dict(source)
        layers.load_full_state_dict(staged, expected.state_dict())
        assert counts(staged) == counts(source)
    alone.load_state_dict(whole)
    assert counts(alone) == counts(expected)
    with layout(2, tp=2):
        for route in (
            lambda target: layers.load_checkpoint(tmp_path, target),
            lambda target: layers.load_full_state_dict(target, whole),
            lambda target: layers.reshard(source, target),
        ):
            target = blocks([0, 1], False)
            plan = route(target)
            assert counts(target) == counts(expected)
        source[0].linear.count = "later"
        plan()
        assert [block.linear.count for block in target] == ["later"] * 2


def test_extra_state_that_cannot_be_stored_or_placed_is_told_and_nothing_is_lost(tmp_path):
    model = nn.Sequential(Counting(1))
    layers.save_checkpoint(tmp_path / "a", model)
    model[0].count = print
    for call in (
        lambda: layers.save_checkpoint(tmp_path / "a", model),
        lambda: layers.full_state_dict(model),
        lambda: layers.reshard(model, nn.Sequential(Counting())),
    ):
        with pytest.raises(ps.ArgumentError, match=r"get_extra_state\(\) of Counting.*pickle"):
            call()
    layers.load_checkpoint(tmp_path / "a", model)
    assert model[0].count == 1
    with pytest.raises(ps.ArgumentError, match="0._extra_state is not in the model"):
        layers.load_checkpoint(tmp_path / "a", nn.Sequential())
    layers.save_checkpoint(tmp_path / "b", nn.Sequential())
    with pytest.warns(match="0._extra_state was not stored"):
        layers.load_checkpoint(tmp_path / "b", model)


def with_buffer(values):
    model = layers.Linear(2, 2, name="linear")
    model.register_buffer("values", values)
    return model


@on_ranks(2)
def test_buffers_and_extra_state_that_differ_between_ranks_come_back_or_are_refused(rank, tmp_path):
    own = torch.zeros(2, 300)
    own[-1, -1] = rank
    for axis in ("cp", "tp"):
        with layout(2, **{axis: 2}):
            source, loaded, moved = (with_buffer(one) for one in (own, own + 5, own + 5))
            source.inner, loaded.inner, moved.inner = Counting(rank), Counting(), Counting()
            layers.save_checkpoint(tmp_path / axis, source)
            layers.load_checkpoint(tmp_path / axis, loaded)
            layers.reshard(source, moved)
            for target in (loaded, moved):
                assert_same((target.values, target.inner.count), (own, rank))
    with layout(2):
        target = with_buffer(own + 5)
        target.inner = Counting()
        with pytest.raises(ps.ArgumentError, match="values differs between the ranks of tp=2"):
            layers.load_checkpoint(tmp_path / "tp", target)
        assert_same(target.values, own + 5)
        with pytest.warns(match="Every rank gets the first's"):
            layers.load_checkpoint(tmp_path / "cp", target)
        assert_same((target.values, target.inner.count), (torch.zeros(2, 300), 0))


@on_ranks(2)
def test_conjugate_and_negative_views_give_and_take_their_values(rank, tmp_path):
    def views(seed):
        values = torch.randn(2, 3, dtype=torch.cfloat, generator=torch.manual_seed(seed))
        return values.conj(), values.conj().imag, values[0, 0].conj().imag

    for view, room in zip(views(0), views(1), strict=True):
        assert view.is_conj() or view.is_neg()
        expected = view.resolve_conj().resolve_neg()
        with layout(2, tp=2):
            source = with_buffer(view)
        assert_same(layers.full_state_dict(source)["values"], expected)
        with layout(2):
            target = with_buffer(room)
        for blocking in (True, False):
            layers.save_checkpoint(tmp_path, source, extra=view, blocking=blocking)
            room.zero_()
            assert_same((layers.load_checkpoint(tmp_path, target), room), (expected, expected))
        room.zero_()
        layers.reshard(source, target)
        assert_same(room, expected)


@on_ranks(2)
def test_a_float32_model_gets_the_masters_of_a_bfloat16_run(rank, tmp_path):
    def build(dtype):
        model = layers.Linear(
            4, 4, bias=False, parallel_mode="column", params_dtype=dtype, name="a"
        )
        return model, layers.WholeTensorOptimizer(model, torch.optim.SGD, lr=1.0)

    with layout(2, tp=2):
        source, optimizer = build(torch.bfloat16)
        nn.init.ones_(source.weight)
        source.weight.grad = torch.full_like(source.weight, 2**-12)
        optimizer.step()
        source.weight.data[:, 0] = 3  # which the masters have not seen
        layers.save_checkpoint(tmp_path, source, optimizer)
    expected = torch.tensor([3, *[1 - 2**-12] * 3]).expand(4, 4)
    with layout(2):
        for route in (
            lambda model, _: layers.load_checkpoint(tmp_path, model),
            lambda model, fresh: layers.load_checkpoint(tmp_path, model, fresh),
            lambda model, fresh: layers.reshard(
                source, model, source_optimizer=optimizer, target_optimizer=fresh
            ),
        ):
            model, fresh = build(torch.float32)
            route(model, fresh)
            assert_same(model.weight.data, expected)

        torch.distributed.barrier()
        files = list(tmp_path.glob("*/optimizer/*"))
        for file in files if rank == 0 else ():
            file.write_bytes(file.read_bytes()[:-1] + b"!")
        with pytest.raises(ps.ArgumentError, match="checksum"):
            layers.load_checkpoint(tmp_path, model)
        for file in files if rank == 0 else ():
            file.unlink()
        layers.load_checkpoint(tmp_path, model)
        assert_same(model.weight.data, expected.bfloat16().float())


def test_a_dict_among_an_optimizers_settings_comes_back(tmp_path):
    model = nn.Linear(2, 2)
    saved, loaded = (
        torch.optim.SGD([{"params": model.parameters(), "schedule": {"span": (0, step)}}])
        for step in (7, 0)
    )
    layers.save_checkpoint(tmp_path, model, saved)
    layers.load_checkpoint(tmp_path, model, loaded)
    assert loaded.param_groups[0]["schedule"] == {"span": (0, 7)}
