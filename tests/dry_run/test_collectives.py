"""The null GPU keeps NCCL's rules, so a planted fault fails where Gloo would let it pass."""

import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import layers
import parallel_state as ps
from parallel_state import _torch_private
from parallel_state._peers import collectives
from tests.ranks import on_ranks, run_ranks, take_a_gpu

pytestmark = pytest.mark.gpu(only="null")


def ones(count=4, dtype=torch.float32):
    return torch.ones(count, dtype=dtype, device="cuda")


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@on_ranks(3, backend="nccl")
def test_each_collective_gives_its_result(rank, device):
    group = dist.new_group(backend="nccl" if device == "cuda" else "gloo")
    table = torch.arange(9.0).view(3, 3) ** 2  # each rank has a row

    def check(expected, call):
        x, y = table[rank].to(device, copy=True), torch.zeros_like(expected, device=device)
        call(x, y)
        assert torch.equal((y if y.any() else x).cpu(), expected), expected

    for op, reduce in ((dist.ReduceOp.SUM, torch.sum), (dist.ReduceOp.MAX, torch.amax)):
        check(reduce(table, 0), lambda x, _, op=op: dist.all_reduce(x, op, group))
    check(table[1], lambda x, _: dist.broadcast(x, 1, group))
    check(table.sum(0) if rank == 2 else table[rank], lambda x, _: dist.reduce(x, 2, group=group))
    check(table, lambda x, y: dist.all_gather(list(y), x, group))
    check(table.flatten(), lambda x, y: _torch_private.all_gather(y, x, group, False))
    check(table.sum(0)[rank, None], lambda x, y: _torch_private.reduce_scatter(y, x, group, False))
    check(table[:, rank], lambda x, y: dist.all_to_all_single(y, x, group=group))
    check(table[1, rank, None], lambda x, y: dist.scatter(y, parts_on(1, x[:, None]), 1, group))
    check(
        table if rank == 1 else table[rank], lambda x, y: dist.gather(x, parts_on(1, y), 1, group)
    )

    x, y = table[rank].to(device), torch.zeros(3, device=device)
    ring = [(dist.isend, x, (rank + 1) % 3, group), (dist.irecv, y, (rank - 1) % 3, group)]
    for work in dist.batch_isend_irecv([dist.P2POp(*fields) for fields in ring]):
        work.wait()
    assert torch.equal(y.cpu(), table[rank - 1])


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@on_ranks(2, backend="gloo")
def test_torchs_ddp_runs_on_gloo(rank, device):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, device=device))
    model(torch.full((1,), 2.0 * rank, device=device)).backward()
    assert model.module.weight.grad.item() == 1


def parts_on(root, x):
    return list(x) if dist.get_rank() == root else None


@on_ranks(2, backend="nccl")
def test_a_sum_of_scaled_terms(rank):
    x = ones(1) + rank
    dist.all_reduce(x, dist._make_nccl_premul_sum(0.5))  # as FSDP2 divides its gradients
    assert x.item() == 1.5


@on_ranks(4, backend=None)
def test_groups_that_are_split_from_a_bound_world(rank, tmp_path):
    store = dist.FileStore(str(tmp_path / "store"), 4)
    dist.init_process_group(
        "nccl", store=store, rank=rank, world_size=4, device_id=take_a_gpu(rank, 4)
    )
    mesh = dist.device_mesh.init_device_mesh("cuda", (2, 2))
    first = dist.new_group([0, 1, 2])
    total = ones(1) * 2**rank
    dist.all_reduce(total, group=mesh.get_group(0))
    assert total.item() == [5, 10][rank % 2]
    if rank < 3:
        dist.all_reduce(total, dist.ReduceOp.AVG, first)
        assert total.item() == pytest.approx(20 / 3)


@on_ranks(2, backend="nccl")
def test_a_result_is_nan_until_its_stream_has_waited(rank):
    x = ones()
    work = dist.all_reduce(x, async_op=True)
    assert x.isnan().all()
    with torch.cuda.stream(torch.cuda.Stream()):
        work.wait()
    assert x.isnan().all()
    work.wait()
    assert x.tolist() == [2] * 4


@on_ranks(2, backend="nccl")
def test_a_result_may_be_polled_for_or_passed_on_or_never_read(rank):
    x = ones()
    work = dist.all_reduce(x, async_op=True)
    while not work.is_completed():
        time.sleep(0.01)
    assert x.tolist() == [2] * 4
    dist.all_reduce(x, async_op=True)
    dist.all_reduce(x, async_op=True).wait()  # NCCL runs the two in order
    assert x.tolist() == [8] * 4
    dist.all_reduce(x, async_op=True)
    x.fill_(3)  # as when its memory is used again
    torch.cuda.synchronize()
    assert x.tolist() == [3] * 4


@on_ranks(2, backend="nccl")
def test_a_result_that_nothing_waits_for_does_not_pass_for_a_later_one(rank):
    other, x = dist.new_group(), ones() * 100
    dist.all_reduce(x, async_op=True)
    dist.all_reduce(x.fill_(1), group=other)
    torch.cuda.synchronize()
    assert x.tolist() == [2] * 4


@on_ranks(2, backend=None)
def test_a_second_world_may_use_the_names_of_the_first(rank, tmp_path):
    take_a_gpu(rank, 2)
    for members in ([0], [0, 1]):
        store = dist.FileStore(str(tmp_path / str(members)), 2)
        dist.init_process_group("nccl", store=store, rank=rank, world_size=2)
        group, x = dist.new_group(members), ones(1)
        if rank in members:
            dist.all_reduce(x, group=group)
            assert x.item() == len(members)
        dist.destroy_process_group()


@on_ranks(2, backend="gloo")
def test_a_thread_may_release_ranks_whose_main_threads_all_wait(rank):
    x = torch.full((1,), rank)
    if rank:
        threading.Timer(0.5, dist.send, (x, 0)).start()
    else:
        dist.recv(x, 1)
    dist.barrier()
    assert x == 1


def both_send_first(rank):
    for work in [dist.isend(ones(), 1 - rank), dist.irecv(ones(), 1 - rank)]:
        work.wait()


def tags(rank):
    transfer = dist.irecv if rank else dist.isend
    for count in (8, 4) if rank else (4, 8):
        transfer(ones(count), 1 - rank, tag=count)


def another_order(rank):
    calls = [lambda: dist.all_reduce(ones()), lambda: dist.broadcast(ones(), 0)]
    for call in calls[:: 1 - 2 * rank]:
        call()


def crossed_groups(rank):
    for group in [dist.new_group(), dist.new_group()][:: 1 - 2 * rank]:
        dist.all_reduce(ones(), group=group)


def another_dtype(rank):
    dist.all_reduce(ones(4, [torch.float32, torch.bfloat16][rank]))


def one_rank_alone(rank):
    dist.barrier()
    if rank == 0:
        dist.all_reduce(ones())


def unequal_parts(rank):
    gloo = dist.new_group(backend="gloo")
    dist.all_to_all_single(torch.ones(2 + 2 * rank), torch.ones(2), group=gloo)


def gloo_against_nccl(rank):
    group = dist.new_group(backend="gloo")
    dist.barrier()
    dist.barrier(group) if rank else dist.barrier()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (
            both_send_first,
            r"Hang: a send .* of 4 float32 .* waits for rank \d.\n  On rank \d, .* a send",
        ),
        (tags, "Mismatch .* rank 0 calls a send .* of 4 float32 .* rank 1 .* of 8 float32"),
        (another_order, r"rank 0 calls all_reduce\(sum\) .* rank 1 calls broadcast\(root 0\)"),
        (crossed_groups, "(?s)in different orders.*group_name is '1'.*group_name is '2'"),
        (another_dtype, r"of 4 float32 at test_collectives.py:\d+, but .* of 4 bfloat16"),
        (one_rank_alone, "'world' group .* waits for rank 1.\n  On rank 1, the program has ended"),
        (unequal_parts, "rank 1 expects 8 bytes of rank 0, which sends 4"),
        (gloo_against_nccl, "barrier on the 'unnamed' group of ranks 0-1, (which rank 1|at)"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_fault_is_named(fault, message):
    with pytest.raises(pytest.fail.Exception, match=message):
        run_ranks(2, fault, backend="nccl")


# Each of these breaks the library as a careless change might.


def missing_wait():
    """The reduction of a column-parallel layer's input gradient runs beside a product."""
    return mock.patch.object(dist.Work, "wait")


def unbatched_sends():
    def one_by_one(operations):
        return [one.op(one.tensor, one.peer, one.group) for one in operations]

    return mock.patch.object(dist, "batch_isend_irecv", one_by_one)


def cpu_tensor():
    return mock.patch.object(collectives, "collective_device", return_value=torch.device("cpu"))


def train_a_step(rank, sizes, fault):
    ps.initialize_model_parallel(*sizes)
    ps.manual_seed(0)
    if fault is not None:
        fault().start()
    gpt = layers.GPT(32, 16, 2, 2, device="cuda", backend="torch")
    pipeline = layers.Pipeline(
        gpt,
        lambda y, target: gpt.loss(y, target).sum(),
        microbatches=4,
        activation_shape=(8, 1, 16),
    )
    tokens = [torch.arange(8, device="cuda")[:, None]] * 4
    pipeline.step(tokens, tokens, step=0)
    assert layers.clip_grad_norm_(gpt, 1.0).isfinite(), "the gradients are not finite"


@pytest.mark.parametrize(
    ("sizes", "fault", "message"),
    [
        ((2, 1), missing_wait, "the gradients are not finite"),
        ((1, 2), unbatched_sends, "Hang: a send from rank . to rank . .* 'pp' group"),
        ((1, 2), cpu_tensor, "No backend type associated with device type cpu"),
    ],
    ids=["missing wait", "unbatched sends", "CPU tensor"],
)
def test_a_fault_that_is_planted_in_the_library_fails(sizes, fault, message):
    run_ranks(2, train_a_step, sizes, None, backend="nccl")
    with pytest.raises(pytest.fail.Exception, match=message):
        run_ranks(2, train_a_step, sizes, fault, backend="nccl")
