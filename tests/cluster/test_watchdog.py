"""Planted faults on real ranks, and what the watchdog says of each."""

import gc
import json
import os
import re
import signal
import socket
import threading
import time
import weakref
from contextlib import closing
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import layers
import parallel_state as ps
from parallel_state._peers import world_log
from parallel_state._torch_private import flight_recorder
from parallel_state._watchdog.connection import Connection, Intervals
from parallel_state._watchdog.diagnosis import Diagnosis
from parallel_state._watchdog.messages import Hello, LeftBlock, RankFailure, Status, Wait, encode
from tests import pickling
from tests.cluster.jobs import forked_ranks, free_port, pose_as_rank, wait_until
from tests.ranks import on_ranks

SECONDS = 1.5


def as_rank(rank, world, port, folder, job):
    os.dup2(os.open(folder / f"errors{rank}", os.O_WRONLY | os.O_CREAT), 2)
    pose_as_rank(rank, world, port, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    socket.gethostname = lambda: f"host{rank // 4}"
    ps.init_distributed()
    pickling.loads(job)(rank)


@pytest.fixture
def run(tmp_path):
    """Gives each rank's exit status and its stderr, once all but the `frozen` have ended."""

    def run(world, job, frozen=()):
        arguments = world, free_port(), tmp_path, pickling.dumps(job)
        with forked_ranks(world, as_rank, *arguments) as ranks:
            others = [process for rank, process in enumerate(ranks) if rank not in frozen]
            wait_until(lambda: not any(process.is_alive() for process in others))
            statuses = [process.exitcode for process in ranks]
        return statuses, [(tmp_path / f"errors{rank}").read_text() for rank in range(world)]

    return run


def the_report(errors):
    (report,) = (text for text in errors if "watchdog:" in text)
    assert report.count("watchdog:") == 1, report
    return report


def reduce(context, *names):
    for name in names:
        dist.all_reduce(torch.ones(4), group=context.group(name))


def eight_ranks(fault):
    """TP 2 x DP 2 x PP 2. In its third step, `fault(rank, context)` comes first."""

    def job(rank):
        context = ps.initialize_model_parallel(2, 2)
        with ps.watchdog(SECONDS):
            for step in range(5):
                if step == 2:
                    fault(rank, context)
                reduce(context, "tp", "dp", "pp")

    return job


def read_the_next_batch():
    time.sleep(600)


def test_a_stall_is_named_with_its_group_operation_host_and_stack(run):
    statuses, errors = run(8, eight_ranks(lambda rank, _: rank == 5 and read_the_next_batch()))
    report = the_report(errors)
    found = re.search(
        r"rank 4 has waited (\d+) s in all_reduce on the 'tp' group .* of ranks 4-5; "
        r"rank 5 on host1 has not entered it\.",
        report,
    )
    assert found and int(found[1]) < 60 and statuses == [1] * 8, report
    assert re.search(r"rank 5 on host1 is at:\n(  .*\n)*  .*in read_the_next_batch", report)
    assert set(re.findall(r"; (.*) not entered", report)) == {"rank 5 on host1 has"}
    assert "Behind them" in report


@pytest.mark.slow
def test_a_crash_is_named(run):
    statuses, errors = run(8, eight_ranks(lambda rank, _: rank == 6 and os._exit(9)))
    report = the_report(errors)
    assert "watchdog: rank 6 on host1 died without a word" in report
    assert re.search(r"rank 7 .* all_reduce on the 'tp' group.*; rank 6 on host1 has not", report)
    assert "rank 6 on host1 is at" not in report and statuses == [1] * 6 + [9, 1]


@pytest.mark.slow
def test_two_groups_entered_in_opposite_orders_are_both_named(run):
    def swap_on_rank_3(rank, context):
        reduce(context, *(["tp", "amax"] if rank == 3 else ["amax", "tp"]))

    report = the_report(run(8, eight_ranks(swap_on_rank_3))[1])
    assert re.search(
        r"ranks 0-2 have .* 'tp_dp_cp' group .*'amax'.*; rank 3 on host0 has not", report
    )
    assert re.search(r"rank 3 has .* on the 'tp' group .*; rank 2 on host0 has not", report)
    assert "They wait for each other" in report and "in swap_on_rank_3" in report
    assert "Traceback" not in report


def test_a_rank_that_raises_is_named_with_its_error_and_keeps_it(run):
    def job(rank):
        context = ps.initialize_model_parallel(2)
        try:
            with ps.watchdog(600):
                if rank == 1:
                    raise KeyError("a bad sample")
                reduce(context, "tp")
        except KeyError:
            dist.destroy_process_group()
            os._exit(7)

    statuses, errors = run(2, job)
    assert "rank 1 on host0 raised KeyError: 'a bad sample'" in the_report(errors)
    assert "'tp' group" in errors[0] and re.search(r"is at:\n  File .* in job", errors[0])
    assert statuses == [1, 7]


def test_a_pipeline_names_the_stage_that_does_not_send(run):
    def job(rank):
        ps.initialize_model_parallel(1, 2)
        stage = layers.Linear(4, 4, name=f"stage{rank}")
        pipeline = layers.Pipeline(
            stage, lambda y, _: y.sum(), microbatches=2, activation_shape=(3, 1, 4)
        )
        batches = [torch.ones(3, 1, 4)] * 2
        with ps.watchdog(SECONDS):
            pipeline.step(batches, batches)
            if rank == 0:
                stage.register_forward_hook(lambda *_: read_the_next_batch())
            pipeline.step(batches, batches)

    report = the_report(run(2, job)[1])
    assert re.search(r"rank 1 .* recv on the 'pp' group.*; rank 0 on host0 has not .* send", report)
    assert "in read_the_next_batch" in report


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 2])
def test_a_frozen_rank_is_named_by_one_or_if_it_hosts_the_store_by_each(run, victim):
    def job(rank):
        context = ps.initialize_model_parallel()
        with ps.watchdog(SECONDS):
            reduce(context, "dp")
            if rank == victim:
                os.kill(os.getpid(), signal.SIGSTOP)
            reduce(context, "dp")

    statuses, errors = run(3, job, frozen=[victim])
    speakers = [rank for rank, text in enumerate(errors) if "watchdog:" in text]
    assert speakers == ([1, 2] if victim == 0 else [0]) and statuses.count(1) == 2
    for rank in speakers:
        assert f"rank {victim} on host0 gave no sign of life" in errors[rank]
        assert "all_reduce on the 'dp_cp' group (also 'dp'" in errors[rank]
        assert f"rank {victim} on host0 is at" not in errors[rank]


@pytest.mark.slow
def test_it_speaks_before_the_groups_timeout_and_can_let_the_job_go_on(run):
    def job(rank):
        context = ps.initialize_model_parallel(2, distributed_timeout_minutes=6 / 60)
        with ps.watchdog(600, abort=False):
            time.sleep(5.7 * rank)
            reduce(context, "tp")

    statuses, errors = run(2, job)
    assert statuses == [0, 0] and "rank 1 on host0 has not entered it" in the_report(errors)


@pytest.mark.slow
def test_without_abort_each_hang_is_reported_once(run):
    def job(rank):
        context = ps.initialize_model_parallel(2)
        with ps.watchdog(0.5, abort=False):
            time.sleep(2 * rank)
            reduce(context, "tp")
            time.sleep(2 * (1 - rank))
            context.barrier("saved")

    statuses, (report, nothing) = run(2, job)
    first, second = re.findall("watchdog: (.*)", report)
    assert "all_reduce" in first and "rank 1 on host0 has not entered" in first
    assert "barrier('saved')" in second and "rank 0 on host0 has not entered" in second
    assert statuses == [0, 0] and "watchdog" not in nothing


def test_without_abort_the_others_may_leave_after_a_death(run):
    def job(rank):
        with ps.watchdog(600, abort=False):
            if rank == 1:
                os._exit(9)

    statuses, errors = run(3, job)
    assert statuses == [0, 9, 0] and "rank 1 on host0 died" in the_report(errors)


def test_a_slow_job_that_waits_for_nobody_is_left_alone(run):
    def job(rank):
        context = ps.initialize_model_parallel(2)
        send, threads = dist.ProcessGroup.send, threading.active_count()
        with ps.watchdog(0.5):
            works = [] if rank else [dist.irecv(torch.ones(1)), dist.irecv(torch.ones(1), 1, tag=1)]
            works += [dist.isend(torch.ones(1), 0)] if rank else []
            time.sleep(1.2)  # one transfer is over, and nobody needs the other yet
            works += [dist.isend(torch.ones(1), 0, tag=1)] if rank else []
            for work in works:
                work.wait()
            reduce(context, "tp")
            time.sleep(1.2 * rank)  # rank 0 waits at the end of the block
        with pytest.raises(StopIteration), ps.watchdog(0.5):
            raise StopIteration
        assert (
            threading.active_count() == threads and dist.ProcessGroup.send.__name__ == send.__name__
        )
        reduce(context, "tp")

    statuses, errors = run(2, job)
    assert statuses == [0, 0] and "watchdog" not in "".join(errors), errors


def test_a_call_that_the_recorder_has_not_seen_is_found_on_the_stack(run):
    def job(rank):
        group = ps.initialize_model_parallel(2).group("tp")
        # As NCCL's first collective on a group waits for the others to connect.
        connect = dist.distributed_c10d.__dict__
        exec("def all_reduce(group): time.sleep(600)", connect)
        with ps.watchdog(SECONDS):
            connect["all_reduce"](group) if rank == 0 else read_the_next_batch()

    assert re.search(
        r"all_reduce on the 'tp' .*rank 1 on host0 has not", the_report(run(2, job)[1])
    )


def waiting_in(*waits):
    return Status(list(waits), {wait.channel: wait.number for wait in waits}, {}, "  (a stack)")


def test_on_a_gpu_a_collective_behind_another_has_not_been_entered():
    """NCCL's calls return at once, so both ranks have begun both."""
    tp, dp = (Wait(name, f"on {name}", "all_reduce", 7, [(0, 2, 1)], 9.0) for name in ("tp", "dp"))
    lines = Diagnosis({0: waiting_in(tp, dp), 1: waiting_in(dp, tp)}, {}).lines()
    assert lines[:2] == [
        "rank 0 has waited 9 s in all_reduce on tp of ranks 0-1; rank 1 has not entered it.",
        "rank 1 has waited 9 s in all_reduce on dp of ranks 0-1; rank 0 has not entered it.",
    ]
    other = tp._replace(operation="broadcast", inputs="Half[2]")
    (line, *_) = Diagnosis({0: waiting_in(tp), 1: waiting_in(other)}, {}).lines()
    assert "different calls: all_reduce() on rank 0, broadcast(Half[2]) on rank 1" in line
    assert "suspect the network" in Diagnosis({0: waiting_in(tp), 1: waiting_in(tp)}, {}).lines()[0]


def test_the_members_of_an_nccl_batch_end_with_it(monkeypatch):
    def entry(name, batch, is_retired):
        return {
            "process_group": ("7", "pp"),
            "profiling_name": f"nccl:{name}",
            "collective_seq_id": 0,
            "p2p_seq_id": batch,
            "is_p2p": name != "coalesced",
            "retired": is_retired,
            "state": "scheduled",
            "time_created_ns": batch,
            "input_dtypes": [],
            "input_sizes": [],
        }

    entries = [entry("send 0->1", 1, False), entry("coalesced", 1, True)]
    entries += [entry("recv 0<-1", 2, False), entry("coalesced", 2, False)]
    monkeypatch.setattr(flight_recorder, "_dumps", lambda **_: [{"entries": entries}])
    found = flight_recorder.recorded_operations()
    assert [(one.is_p2p, one.is_finished) for one in found] == [(True, True), (True, False)]


def test_a_batch_of_nccl_sends_lacks_only_the_peer_that_is_behind():
    batch = Wait("pp", "on pp", "coalesced", None, [(0, 3, 1)], 9.0)
    statuses = {
        0: Status([], {}, {"pp send 1": 4}, ""),
        1: Status([batch], {}, {"pp recv 0": 4, "pp send 2": 4}, ""),
        2: Status([], {}, {"pp recv 1": 3}, ""),
    }
    assert "; rank 2 has not entered" in Diagnosis(statuses, {}).lines()[0]
    statuses[2].transfers["pp recv 1"] = 4  # as when both send first, or a link is down
    assert "the other side has begun it too" in Diagnosis(statuses, {}).lines()[0]


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), float("inf"), "5", True, timedelta(1)])
def test_bad_limits_are_refused(seconds):
    with pytest.raises(ps.ArgumentError, match="seconds=.* a finite number above 0"):
        ps.watchdog(seconds)


@on_ranks(2)
def test_ranks_must_enter_alike_and_once(rank):
    with pytest.raises(ps.AgreementError, match="seconds: 5.0 on rank 0; 6.0 on rank 1"):
        ps.watchdog(5 + rank).__enter__()
    with ps.watchdog(60), pytest.raises(ps.StateError, match="running already"):
        ps.watchdog(60).__enter__()


def test_messages_keep_their_types_and_a_close_shows_while_a_fork_holds_a_copy():
    ours, theirs = (Connection(end, Intervals(1)) for end in socket.socketpair())
    status = Status([Wait("tp", "on tp", "all_reduce", 7, [])], {"tp": 7}, {}, "x" * 50000)
    ours.send(status)
    assert theirs.receive().waits[0].operation == "all_reduce"
    ours.send(LeftBlock(1, RankFailure("no")))
    assert theirs.receive().failure.text == "no"
    copy = os.dup(ours.fileno())
    ours.close()
    assert theirs.poll(0) and theirs.receive() is None
    os.close(copy)
    theirs.close()


def test_half_a_message_is_not_awaited_for_long():
    ours, theirs = socket.socketpair()
    with ours, closing(Connection(theirs, Intervals(1))) as connection:
        ours.sendall(b"\0\0\0\x09[")
        assert connection.receive() is None


@on_ranks(1)
def test_other_programs_that_connect_are_dropped(rank):
    def framed(data):
        return len(data).to_bytes(4, "big") + data

    texts = [b"\0", b"GET / HTTP/1.1\r\n", framed(b"[1, 2]")[:-1], framed(b'["Status", [1]]')]
    with ps.watchdog(SECONDS):
        _, _, port, _ = json.loads(world_log().store.get("watchdog/address"))
        for text in [*texts, framed(encode(Hello(0, "host", "a wrong password")))]:
            with socket.create_connection(("127.0.0.1", port), timeout=10) as client:
                client.sendall(text)
                assert client.recv(1) == b""


def test_a_lone_process_needs_no_world(monkeypatch):
    with ps.watchdog(1):
        assert not dist.is_initialized()
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ps.NotInitializedError, match="init_distributed"), ps.watchdog(1):
        pass


@on_ranks(1)
def test_looking_at_the_stack_keeps_no_tensor_alive(rank):
    def forward():
        activation = torch.ones(4)
        time.sleep(0.5)  # several looks
        return weakref.ref(activation)

    gc.disable()
    with ps.watchdog(SECONDS):
        activation = forward()
        wait_until(lambda: activation() is None)
