"""A context's barrier, its release and restore, and its userbuffers."""

import enum
import importlib.util
import socket
import sys
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import fp8
import layers
import parallel_state as ps
from parallel_state import _torch_private
from parallel_state.compat import apex
from tests.cluster.jobs import free_port, pose_as_rank
from tests.core.test_groups import (
    assert_pairs_time_out,
    check_every_role,
    groups_held,
    reached,
    resources,
    settle_to,
    take_route,
)
from tests.ranks import fake_world, on_ranks, run_ranks


@on_ranks(4)
def test_a_barrier_names_the_ranks_and_hosts_that_did_not_arrive(rank):
    socket.gethostname = lambda: f"host{rank // 2}"
    context = ps.initialize_model_parallel(2)
    message = (
        r"barrier\('save'\) failed.\nAfter 2 s, ranks 1, 3 of 4 had not.*\n"
        r"Look at: host0 \(rank 1\), host1 \(rank 3\)"
    )
    for late in (0, 1):  # a late rank reads the same verdict, and is in step afterwards
        dist.barrier()
        if rank % 2 == late:
            with pytest.raises(ps.AgreementError, match=message):
                context.barrier("save", timeout_minutes=2 / 60)
    with pytest.raises(
        ps.AgreementError, match=r"barrier\('train'\) on ranks 0-2; barrier\('eval'\) on rank 3"
    ):
        context.barrier("eval" if rank == 3 else "train")
    context.barrier("again")


def test_barriers_hold_ranks_back_and_leave_no_keys():
    def body(rank, port):
        pose_as_rank(rank, 3, port)
        ps.init_distributed()
        context, store = (
            ps.create_context(ps.Layout(2), ranks=[0, 2]),
            dist.group.WORLD.get_group_store(),
        )
        keys = []
        for step in range(30 if context else 0):
            store.add("steps", 1)
            context.barrier(f"step {step}")
            assert store.add("steps", 0) >= 2 * (step + 1)
            keys.append(store.num_keys())
        assert not keys or keys[-1] < keys[1] + 10

    run_ranks(3, body, free_port(), backend=None)


@pytest.mark.slow
@on_ranks(4)
def test_release_frees_every_group_and_the_same_layers_train_on(rank):
    def train(pause):
        baseline = resources()
        context = ps.initialize_model_parallel(2)
        ps.manual_seed(0)
        module = layers.LayerNormMLP(
            8, 16, set_parallel_mode=True, sequence_parallel=True, name="mlp"
        )
        recipe = fp8.DelayedScaling(amax_history_len=4)
        manager = fp8.Fp8Manager(module, recipe)
        optimizer, losses = torch.optim.SGD(module.parameters(), 0.01), []
        for step in range(3):
            inputs = torch.randn(4, 2, 8, generator=torch.Generator().manual_seed(10 * step + rank))
            model = layers.data_parallel(module)
            with fp8.autocast(recipe=recipe):
                loss = model(inputs).square().mean()
            loss.backward()
            layers.clip_grad_norm_(model, 1.0)
            manager.update()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            del model, loss
            if pause:
                context.release()
                context.release()
                assert (
                    settle_to(baseline) == baseline
                    and ps.get_tensor_model_parallel_world_size() == 2
                )
                with pytest.raises(
                    ps.NotInitializedError, match=r"has been released. Call restore\(\)"
                ):
                    module(inputs)
                context.barrier("generating")
                assert context.restore() is False and context.restore() is True
        context.destroy()
        return losses

    assert train(pause=True) == train(pause=False)


@pytest.mark.parametrize("route", ["own groups", "init barrier", "no counter"])
@on_ranks(4)
def test_a_rebuild_disturbs_no_other_group(rank, route):
    take_route(route)
    whole, pair = (
        ps.initialize_model_parallel(1, 4),
        ps.create_context(ps.Layout(2, tp=2), ranks=[1, 2]),
    )
    held = groups_held()
    whole.release()
    users = dist.new_group(timeout=timedelta(seconds=60))
    whole.restore()
    if pair and route == "own groups":
        pair.release()
        pair.restore()
    elif pair:
        with pytest.raises(ps.StateError, match="cannot rebuild without the rest of the world"):
            pair.release()
    for context in filter(None, (whole, pair)):
        check_every_role(context)
    assert groups_held() == held + 1
    assert reached(users) == reached(dist.new_group(timeout=timedelta(seconds=60))) == [0, 1, 2, 3]


@pytest.mark.slow
@on_ranks(2)
def test_the_timeout_survives_a_rebuild_and_a_missing_rank_is_named(rank):
    context = ps.initialize_model_parallel(2, distributed_timeout_minutes=4 / 60)
    context.release()
    context.restore()
    if rank == 0:  # rank 1 skips them all
        group = context.group("tp")
        assert_pairs_time_out(context, milliseconds=4000)
        context._communicators.timeout = timedelta(seconds=0.1)
        with pytest.raises(
            ps.AgreementError, match=r"release\(\) failed.\n.*rank 1 of 2 had not arrived"
        ):
            context.release()
        assert context.group("tp") is group
    dist.barrier()


class SuspendableBackend:
    """NCCL's part in a suspension.

    It has a communicator only after its group's first collective.
    """

    def __init__(self, connected):
        self.connected, self.calls = connected, []

    def memory_stats(self):
        if not self.connected:
            raise RuntimeError("NCCL communicator not initialized.")

    def suspend(self):
        self.calls.append("suspend")

    def resume(self):
        self.calls.append("resume")


@on_ranks(1, backend=None)
def test_a_back_end_that_can_suspend_keeps_its_handles(rank):
    fake_world(0, 4)
    context = ps.initialize_model_parallel(2)
    groups = {name: context.group(name) for name in context.roles}
    backends = {group: SuspendableBackend(group is not groups["amax"]) for group in groups.values()}
    _torch_private.suspendable_backend = backends.get
    context.release()
    assert backends[groups["tp"]].calls == ["suspend"]
    with pytest.raises(ps.NotInitializedError, match="released"):
        ps.get_tensor_model_parallel_group()
    assert context.restore() is True and groups == {name: context.group(name) for name in groups}
    assert all(
        backend.calls == ["suspend", "resume"] * backend.connected for backend in backends.values()
    )
    context.release()
    context.destroy()
    assert groups_held() == 1


@pytest.mark.parametrize(("built", "loaded", "can"), [(7, 7, True), (7, 3, False), (3, 7, False)])
def test_suspending_needs_nccl_2_29_7_when_built_and_when_run(monkeypatch, built, loaded, can):
    backend = SuspendableBackend(True)
    backend.get_build_nccl_version, backend.get_runtime_nccl_version = (
        lambda: (2, 29, built),
        lambda: (2, 29, loaded),
    )
    monkeypatch.setattr(dist, "get_backend_config", lambda group: "cuda:nccl")
    assert (
        _torch_private.suspendable_backend(SimpleNamespace(_get_backend=lambda device: backend))
        is backend
    ) == can


@pytest.mark.gpu(only="real")  # NCCL takes no memory of the null GPU
@on_ranks(2, backend="nccl")
def test_release_gives_gpu_memory_back(rank):
    context, total = ps.initialize_model_parallel(2), torch.ones(2**20, device="cuda")
    dist.all_reduce(total, group=context.group("tp"))
    free = torch.cuda.mem_get_info()[0]
    context.release()
    assert torch.cuda.mem_get_info()[0] > free
    context.restore()
    dist.all_reduce(total, group=context.group("tp"))
    assert total[0].item() == 4


def test_an_offline_context_has_nobody_to_wait_for():
    context = ps.ParallelContext.offline(ps.Layout(2), 0)
    for call in (
        lambda: context.barrier("x"),
        context.release,
        context.restore,
        lambda: context.mpi_communicator("tp"),
    ):
        with pytest.raises(ps.NotInitializedError, match="needs a live context"):
            call()


@on_ranks(2)
def test_mpi_is_refused_without_mpi4py(rank):
    sys.modules["mpi4py"] = None
    with pytest.raises(ps.LaunchError, match="init_mpi_proc_group=True needs mpi4py"):
        apex.initialize_model_parallel(2, init_mpi_proc_group=True)
    assert not ps.is_initialized()


@pytest.mark.skipif(importlib.util.find_spec("mpi4py") is None, reason="needs mpi4py")
@on_ranks(2)
def test_mpi_is_refused_in_a_job_that_it_did_not_start(rank):
    with pytest.raises(ps.LaunchError, match=f"this is rank {rank} of 2, but mpi4py says 0 of 1"):
        ps.initialize_model_parallel(2).mpi_communicator("tp")


def pretend_userbuffers():
    """TE's two functions, less their CUDA work.

    Like the real one, the set-up makes groups, uses them and forgets them.
    """
    te = SimpleNamespace(UserBufferQuantizationMode=enum.Enum("Mode", "NONE FP8"), live=None)

    def initialize_ub(
        shape, tp_size, use_fp8=False, quantization_modes=None, dtype=None, bootstrap_backend=None
    ):
        if te.live:
            raise RuntimeError("UB communicators are already initialized.")
        te.live = shape, tp_size, [mode.name for mode in quantization_modes], bootstrap_backend
        dist.barrier(dist.new_group(backend=bootstrap_backend))
        if dtype == "bad":
            raise TypeError("half way")

    te.initialize_ub, te.destroy_ub = initialize_ub, lambda: setattr(te, "live", None)
    sys.modules["transformer_engine.pytorch"] = te
    return te


@on_ranks(4)
def test_userbuffers_come_and_go_with_their_context(rank):
    te, context = pretend_userbuffers(), ps.initialize_model_parallel(2)
    held = groups_held()
    with pytest.raises(TypeError, match="half way"):
        context.initialize_userbuffers((8, 16), dtype="bad")
    assert te.live is None and groups_held() == held
    context.initialize_userbuffers((8, 16), use_fp8=True)
    for owner in (context, other := ps.create_context(ps.Layout(4, tp=4))):
        with pytest.raises(ps.StateError, match="has userbuffers already"):
            owner.initialize_userbuffers((8, 16))
    other.destroy()
    assert te.live == ([8, 16], 2, ["FP8"], "gloo")
    ps.destroy_model_parallel()
    assert te.live is None and groups_held() == 1


@on_ranks(4)
def test_userbuffers_are_refused_where_they_would_be_wrong(rank):
    scattered, context = (
        ps.create_context(ps.Layout(4, tp=2, order="dp-tp")),
        ps.initialize_model_parallel(2),
    )
    sys.modules["transformer_engine.pytorch"] = None
    with pytest.raises(ps.StateError, match="need Transformer Engine"):
        context.initialize_userbuffers((8, 16))
    te = pretend_userbuffers()
    with pytest.raises(ps.LayoutError, match="2 consecutive ranks.*makes one of ranks 0, 2"):
        scattered.initialize_userbuffers((8, 16))
    with pytest.raises(ps.LayoutError, match="tp=2 does not divide"):
        context.initialize_userbuffers((7, 16))
    with pytest.raises(ps.ArgumentError, match="Did you mean 'dtype'"):
        context.initialize_userbuffers((8, 16), dtyp=None)
    with pytest.raises(
        ps.AgreementError, match=r"shape: \[8, 16\] on ranks 0-2; \[8, 32\] on rank 3"
    ):
        context.initialize_userbuffers((8, 32 if rank == 3 else 16))
    assert te.live is None
