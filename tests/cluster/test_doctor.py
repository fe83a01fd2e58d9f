import argparse
import contextlib
import io
import json
import os
import sys
import time

import pytest
import torch

import parallel_state as ps
from parallel_state_cli._doctor import examine, facts, findings
from parallel_state_cli._job import Job
from tests.cli.commands import BIN, COMMAND, run
from tests.ranks import on_ranks


def consult(context, *, as_json=True):
    """The command's status and output, on ranks that are running already."""
    with contextlib.redirect_stdout(io.StringIO()) as shown:
        flags = argparse.Namespace(json=as_json, strict=False)
        status = examine(flags, Job(context, torch.device("cpu"), "local"))
    return status, json.loads(shown.getvalue() or "null") if as_json else shown.getvalue()


def by_kind(report):
    return {finding["kind"]: finding for finding in report["findings"]}


@pytest.mark.slow
def test_a_healthy_layout_passes(tmp_path):
    report = json.loads(
        run("doctor", "--tp", 2, "--pp", 2, "--json", command=COMMAND, cwd=tmp_path).stdout
    )
    # A busy host may draw these two.
    assert report["ok"] and {"slow rank", "slow group"} >= set(by_kind(report))
    assert (report["launch"]["launcher"], report["versions"]["torch"]) == (
        "local",
        torch.__version__,
    )
    assert report["backends"]["auto"]["name"] and report["fp8"] in ("native", "emulated")
    groups = {
        name: (group["size"], group["count"], group["proved"])
        for name, group in report["groups"].items()
    }
    assert (
        groups["tp"] == groups["pp"] == (2, 2, True)
        and groups["tp_pp"] == (4, 1, True)
        and "dp" not in groups
    )


@pytest.mark.slow
def test_a_module_that_shadows_ours_is_named(tmp_path):
    (tmp_path / "layers.py").write_text("raise SystemError('not ours')")
    shown = run("doctor", command=[BIN / "parallel-state"], cwd=tmp_path, status=1).stdout
    assert (
        f"`import layers` finds {tmp_path}/layers.py" in " ".join(shown.split())
        and "1 error" in shown
    )
    (tmp_path / "parallel_state.py").write_text("raise SystemError('not ours')")
    refused = run("doctor", command=COMMAND, cwd=tmp_path, status=1)
    assert f"finds {tmp_path}/parallel_state.py" in refused.stderr


def test_a_timeout_that_torch_cannot_count_is_refused():
    assert "from 0.1 to 1000000000" in run("doctor", "--timeout", 1e10, status=2).stderr


@on_ranks(4)
def test_it_points_at_the_rank_that_is_slow_or_differs(rank):
    context = ps.initialize_model_parallel(4)
    sys.modules["triton"] = None  # or every rank would check its kernels
    if rank == 1:
        torch.__version__, os.environ["NCCL_ALGO"] = "2.12.0", "Tree"
    if rank == 2:  # a device that is all but stalled
        torch.mm = lambda *_, **__: time.sleep(2)
    status, report = consult(context)
    if rank == 0:
        found = by_kind(report)
        assert status == 1 and not report["ok"] and 2 in found["slow rank"]["ranks"]
        assert (found["versions"]["level"], found["versions"]["ranks"]) == ("error", [1])
        assert (found["environment"]["level"], found["environment"]["ranks"]) == ("warning", [1])


@on_ranks(4)
def test_a_group_with_the_wrong_members_is_caught(rank):
    context = ps.initialize_model_parallel(2)
    sys.modules["triton"] = None
    context._communicators.by_role["tp"] = context.group("dp")
    status, shown = consult(context, as_json=False)
    if rank == 0:
        assert (
            status == 1
            and "WRONG" in shown
            and "it reached 0, 2, not 0-1" in " ".join(shown.split())
        )


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
@on_ranks(2)
def test_a_wrong_kernel_and_an_untested_torch_are_named(rank):
    from layers._backends.triton import kernels, trials

    context, examples = ps.initialize_model_parallel(2), trials.examples()
    trials.examples = lambda: [one for one in examples if one.kernel in ("rotate", "cross_entropy")]
    torch.__version__ = "2.17.0"
    if rank == 1:
        kernels.rotate = lambda x, cos, sin: x * 1
    status, report = consult(context)
    shown = " ".join(consult(context, as_json=False)[1].split())
    if rank == 0:
        found = by_kind(report)
        assert status == 0 and report["kernels"] == {"rotate": None, "cross_entropy": None}
        assert (
            found["kernel"]["ranks"] == [1]
            and "the kernel rotate failed its check" in found["kernel"]["message"]
        )
        assert (
            "torch 2.17.0 is untested: this release is tested on 2.11 to 2.16"
            in found["untested"]["message"]
        )
        assert "agree with torch: rotate, cross_entropy" in shown


def record(rank):
    """Of a job with two ranks on each host. Ranks 4 and 5 have a slow link."""
    probe = {
        "first": rank & ~1,
        "size": 2,
        "wrong": None,
        "sum_is_right": True,
        "communicator": "tp",
    }
    probe |= {"backend": "nccl", "latency_us": 9, "gb_per_s": 20 if rank in (4, 5) else 200}
    known = {
        key: {} for key in ("launch", "versions", "backends", "kernels", "environment", "shadows")
    }
    known |= {
        "device": "GPU",
        "visible_gpus": 2,
        "gpu_binding": None,
        "shared_triton_cache": None,
        "fp8": "native",
        "import_error": None,
        "gflops": 1000,
    }
    return {
        **known,
        "host": f"host{rank // 2}",
        "host_is_loopback": rank < 2,
        "groups": {"tp": probe},
    }


def test_a_slow_link_and_a_loopback_name_are_traced_to_their_host():
    records, layout = [record(rank) for rank in range(8)], ps.Layout(8, tp=2)
    report = findings.report(records, layout, strict=False)
    hosts = {kind: finding["hosts"] for kind, finding in by_kind(report).items()}
    assert hosts == {"slow group": ["host2"], "loopback": ["host0"]}
    assert report["ok"] and not findings.report(records, layout, strict=True)["ok"]


@pytest.mark.parametrize(
    ("variables", "visible", "ranks"),
    [
        ({"SLURM_GPUS_PER_TASK": "1"}, 1, [0, 1]),  # rank 2 has its host to itself
        ({"SLURM_TRES_BIND": "gres/gpu:per_task:1"}, 1, [0, 1]),
        ({"SLURM_GPU_BIND": "closest"}, 1, [0, 1]),
        ({"SLURM_GPUS_PER_TASK": "1"}, 2, None),
        ({"SLURM_GPUS_PER_TASK": "1", "SLURM_GPU_BIND": "none"}, 1, None),
        ({"CUDA_VISIBLE_DEVICES": "3"}, 1, None),
    ],
)
def test_gpus_that_slurm_hides_from_nccl_are_named(monkeypatch, variables, visible, ranks):
    monkeypatch.setattr(os, "environ", variables)
    seen = {"gpu_binding": facts._gpu_binding(), "visible_gpus": visible}
    monkeypatch.undo()
    report = findings.report([record(rank) | seen for rank in range(3)], ps.Layout(3), strict=False)
    assert by_kind(report).get("hidden GPUs", {}).get("ranks") == ranks


@pytest.mark.parametrize(
    ("variables", "shown"),
    [
        ({}, "/net/my home/.triton/cache (nfs4)"),
        ({"TRITON_HOME": "/net/my home/local"}, None),
        ({"TRITON_CACHE_DIR": "/net/my home2"}, None),
        ({"TRITON_CACHE_DIR": "/lus/cache", "TRITON_HOME": "/var"}, "/lus/cache (lustre)"),
    ],
)
def test_a_triton_cache_on_a_network_file_system_is_named(monkeypatch, tmp_path, variables, shown):
    mounts = [
        "/ ext4",
        r"/net/my\040home autofs",
        r"/net/my\040home nfs4",
        r"/net/my\040home/local xfs",
        "/lus lustre",
    ]
    (tmp_path / "mounts").write_text("".join(f"source {mount} rw 0 0\n" for mount in mounts))
    monkeypatch.setattr(facts, "_MOUNTS", tmp_path / "mounts")
    monkeypatch.setattr(os, "environ", {"HOME": "/net/my home", **variables})
    seen = {"shared_triton_cache": facts._shared_triton_cache()}
    monkeypatch.undo()
    report = findings.report([record(0), record(1) | seen], ps.Layout(2), strict=False)
    finding = by_kind(report).get("Triton cache")
    assert finding is None if shown is None else shown in finding["message"]
