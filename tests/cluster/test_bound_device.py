"""With the world bound to a device, torch splits NCCL's communicator for each new group.

Every rank must then make the same splits in the same order. Torch's own Python runs here, over a
back end that records them. It stands where NCCL does, and one process plays each rank in turn.
"""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

import parallel_state as ps
from parallel_state import _torch_private
from parallel_state._groups import build_groups
from tests.ranks import fake_world, on_ranks, take_a_gpu

DEVICE = torch.device("cuda", 0)


class RecordingWorld:
    """Each split is noted as the name that torch gives its group."""

    def __init__(self, rank, size):
        fake_world(rank, size)
        dist.group.WORLD.bound_device_id = DEVICE
        self.splits, self.made = [], []
        c10d._get_split_source = lambda *_: self
        c10d._new_process_group_helper = self._make

    def perform_nocolor_split(self, device):
        self.splits.append(self._name)

    def _make(self, size, rank, members, backend, store, name, **options):
        self._name = name
        is_bound = dist.group.WORLD.bound_device_id is not None
        if rank is None:  # torch's own code decides what such a rank does
            return REAL_HELPER(size, rank, members, backend, store, name, **options)
        self.made.append(options["device_id"])
        if is_bound and backend != "gloo":  # as NCCL's members do, and Gloo's do not
            self.splits.append(name)
        dist.group.WORLD.bound_device_id, device = None, dist.group.WORLD.bound_device_id
        made = REAL_HELPER(size, rank, members, "fake", store, name, timeout=options["timeout"])
        dist.group.WORLD.bound_device_id = device
        return made


REAL_HELPER = c10d._new_process_group_helper


def splits_on_each_rank(size, program):
    worlds = []
    for rank in range(size):
        c10d._new_process_group_helper = REAL_HELPER
        worlds.append(RecordingWorld(rank, size))
        program()
    return [world.splits for world in worlds]


@on_ranks(1, backend=None)
def test_the_recorder_sees_the_splits_that_would_hang(rank):
    def program():
        dist.new_group([0, 1])
        dist.new_group([0, 1], backend="gloo")

    assert splits_on_each_rank(3, program) == [["1"], ["1"], ["1", "2"]]


@pytest.mark.parametrize("builds_alone", [True, False])
@on_ranks(1, backend=None)
def test_all_ranks_split_alike_and_only_for_the_programs_own_groups(rank, builds_alone):
    if not builds_alone:
        build_groups.can_build_alone = lambda: False

    def program():
        dist.new_group([0, 7])
        context = ps.create_context(ps.Layout(4, tp=2), ranks=[1, 2, 5, 6])
        if context is not None and builds_alone:
            context.release()
            context.restore()
        ps.create_context(ps.Layout(8, pp=4))
        dist.new_group([2, 3])
        assert dist.group.WORLD.bound_device_id == DEVICE
        assert context is None or context.group("tp").bound_device_id == DEVICE

    first, *others = splits_on_each_rank(8, program)
    assert len(first) == 2 and others == [first] * 7


@on_ranks(1, backend=None)
def test_a_rank_of_a_large_bound_world_still_makes_only_its_own_groups(rank):
    world = RecordingWorld(777, 1024)
    ps.initialize_model_parallel(8, 16, context_parallel_size=2)
    assert world.splits == [] and 10 < len(world.made) < 25 and set(world.made) == {None}

    _torch_private.guesses_device = lambda backend: True
    world.made.clear()
    ps.create_context(ps.Layout(1024, tp=8))
    assert world.splits == [] and set(world.made) == {DEVICE}


@pytest.mark.gpu
@on_ranks(2, backend=None)
def test_groups_work_on_a_bound_nccl_world(rank, tmp_path):
    device = take_a_gpu(rank, 2)
    store = dist.FileStore(str(tmp_path / "store"), 2)
    dist.init_process_group("nccl", store=store, rank=rank, world_size=2, device_id=device)
    ps.create_context(ps.Layout(1), ranks=[0])
    total = torch.ones(1, device=device)
    for group in (ps.initialize_model_parallel(2).group("tp"), dist.new_group()):
        dist.all_reduce(total, group=group)
    assert total.item() == 4
