"""The figures of a dry run, against those that can be worked out by hand."""

import json
from collections import defaultdict
from itertools import pairwise

import pytest

from tests.dry_run.command import GIB, PRELUDE, dry_run, on_the_null_gpu

pytestmark = on_the_null_gpu

ACCUMULATES = """torch.empty(8 * 2**30, dtype=torch.uint8, device="cuda")
layers = [torch.nn.Linear(8192, 8192, bias=False, device="cuda") for _ in range(4)]
model = torch.nn.Sequential(*layers)
optimizers = [torch.optim.AdamW(half.parameters(), fused=True) for half in (model[:2], model[2:])]
for step in range(1, 100):
    torch.cuda.reset_peak_memory_stats()
    for _ in range(2):
        model(torch.ones(32768, 8192, device="cuda")).sum().backward()
    for optimizer in optimizers:
        optimizer.step()
    model.zero_grad()
    dist.all_reduce(ones(2**20))
    ones().sum().item()
    print("step", step, torch.cuda.max_memory_allocated())
"""


def test_a_plain_scripts_memory_and_work(tmp_path):
    flags = "--world", 64, "--steps", 3
    shown, report = dry_run(tmp_path, *flags, script=PRELUDE + ACCUMULATES)
    printed, _, screen = shown.partition("\n\n")
    _, steps, peaks = zip(*map(str.split, printed.splitlines()), strict=True)
    assert sorted(steps) == list("111222333")  # the run that chooses the ranks prints nothing
    assert screen.startswith("No hang and no mismatch. It fits")
    assert "ran for 3 steps on ranks 0-1, 8 of 64" in screen
    assert len(screen.splitlines()) <= 24 and max(map(len, screen.splitlines())) <= 110

    rank = report["ranks"][0]
    memory = rank["step_memory"]
    assert memory["allocated"] == max(map(int, peaks))
    assert rank["setup_memory"]["allocated"] == 8 * GIB <= rank["setup_memory"]["reserved"]
    assert memory["weights"] == memory["gradients"] == GIB
    assert memory["optimizer"] == pytest.approx(2 * GIB, rel=1e-5)
    assert memory["activations"] > 4 * GIB and memory["other"] < GIB / 8
    assert sum(list(memory.values())[2:]) == memory["allocated"]
    assert rank["outside_torch"] == pytest.approx(1.1 * GIB)

    work = rank["last_step"]
    products = 2 * (3 * 4 - 1)  # the first layer's input has no gradient
    assert work["flops"] == products * 2 * 32768 * 8192**2
    assert work["sent_bytes"] == {"world": 2 * 2**22 * 63 // 64}
    assert work["host_waits"] == {"train.py:18": 1}
    assert not report["model"]["is_host_bound"]


ATTENDS = """q = ones((2, 8, 4096, 128), torch.bfloat16).requires_grad_()
torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True).sum().backward()
torch.bmm(q[0], q[0].mT)
torch.nn.functional.linear(q, q[0, 0, :256], q[0, 0, :2].flatten())
a, one = q.detach()[0, 0].to(torch.float8_e4m3fn), ones(1)[0]
torch._scaled_mm(a, a.t(), one, one, out_dtype=torch.bfloat16)
small = ones(2048)
for _ in range(2000):
    small + sum(range(2000))
"""


def test_every_kind_of_product_is_counted_and_a_slow_host_is_named(tmp_path):
    shown, report = dry_run(tmp_path, "--world", 1, script=PRELUDE + ATTENDS)
    square = 2 * 4096**2 * 128
    expected = 3.5 * 16 * square + 8 * square + 2 * 16 * 4096 * 128 * 256 + square
    assert report["ranks"][0]["last_step"]["flops"] == pytest.approx(expected, rel=1e-9)
    assert report["model"]["is_host_bound"] and "The host sets the pace" in shown


# Each allocation is given a guess, which takes 0.2 s of the CPU's time here.
ALLOCATES = """import time
from parallel_state_cli._dry_run import stub
def slow_fill(*_):
    end = time.thread_time() + 0.2
    while time.thread_time() < end:
        pass
    print("guessed")
stub.fill = slow_fill
for _ in range(10):
    torch.empty(2**22, dtype=torch.uint8, device="cuda")
"""


def test_guessing_an_allocations_values_is_not_the_hosts_work(tmp_path):
    shown, report = dry_run(tmp_path, "--world", 1, script=PRELUDE + ALLOCATES)
    assert shown.count("guessed\n") >= 10
    assert report["ranks"][0]["last_step"]["host_seconds"] < 2


# Torch's own pipeline, on a mesh whose axes have no names.
TORCHS_PIPELINE = """from torch.distributed.pipelining import PipelineStage, Schedule1F1B
mesh = dist.device_mesh.init_device_mesh("cuda", (4, world // 4))
stage = mesh.get_local_rank(0)
layers = (torch.nn.Linear(16384, 16384, bias=False, device="cuda") for _ in range(4))
model = torch.nn.Sequential(*layers).bfloat16()
optimizer = torch.optim.SGD(model.parameters())
own = PipelineStage(model, stage, 4, torch.device("cuda", rank % 8), group=mesh.get_group(0))
schedule = Schedule1F1B(own, 8, lambda y, _: y.sum())
while True:
    x = torch.ones(8 * 8192, 16384, dtype=torch.bfloat16, device="cuda")
    schedule.step(*[x] * (stage == 0), target=x if stage == 3 else None, return_outputs=False)
    optimizer.step()
    optimizer.zero_grad()
"""


def test_a_pipeline_is_found_and_has_the_bubble_of_its_schedule(tmp_path):
    flags = "--world", 16, "--trace", "trace.json"
    _, report = dry_run(tmp_path, *flags, script=PRELUDE + TORCHS_PIPELINE)
    stages = {rank["rank"]: rank["stage"] for rank in report["ranks"]}
    assert stages == {0: 0, 1: 0, 4: 1, 5: 1, 8: 2, 9: 2, 12: 3, 13: 3}
    model = report["model"]
    parts = (
        model["compute"],
        model["bubble"],
        model["host"],
        *model["exposed_communication"].values(),
    )
    assert sum(parts) == pytest.approx(model["seconds"])
    assert model["bubble"] / model["seconds"] == pytest.approx(3 / 11, abs=0.03)

    tracks = defaultdict(list)
    for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]:
        if event["ph"] == "X":
            tracks[event["pid"], event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
    assert {rank for rank, _ in tracks} == set(stages)
    assert all(a[1] <= b[0] + 1e-4 for slices in tracks.values() for a, b in pairwise(slices))
    end = max(slices[-1][1] for slices in tracks.values())
    assert end == pytest.approx(1e6 * model["seconds"], rel=0.01)


EXPERTS = """import layers, parallel_state as ps
ps.initialize_model_parallel(expert_model_parallel_size=8)
moe = layers.MoE(1024, 1024, 64, top_k=8, device="cuda", params_dtype=torch.bfloat16)
moe(torch.ones(32768, 1, 1024, dtype=torch.bfloat16, device="cuda")).sum().backward()
"""


def test_experts_get_equal_loads_and_the_report_says_so(tmp_path):
    shown, report = dry_run(tmp_path, "--world", 64, script=PRELUDE + EXPERTS)
    assert report["ran"] == [0, 1, 8] and "Experts were taken to get equal loads" in shown
    rows = 32768 * 8 * 1024 * 2
    for rank in report["ranks"]:  # there and back, and the gradient of the results
        assert rank["last_step"]["sent_bytes"]["ep"] == pytest.approx(3 * rows * 7 / 8, rel=0.01)
    assert len({rank["peak_allocated"] for rank in report["ranks"]}) == 1


FSDP = """import layers, parallel_state as ps
ps.initialize_model_parallel(expert_model_parallel_size=2)
gpt = layers.GPT(256, 2048, 8, 16, moe={"num_experts": 2}, device="cuda", backend="torch")
model = layers.data_parallel(gpt, param_dtype=torch.bfloat16)
optimizer = torch.optim.SGD(model.parameters())
for _ in range(2):
    for _ in range(2):
        model(torch.zeros(16, 1, dtype=torch.long, device="cuda")).sum().backward()
        print(torch.cuda.max_memory_allocated())
        torch.cuda.reset_peak_memory_stats()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_fsdp_keeps_neither_unsharded_experts_nor_the_reductions_of_a_later_pass(tmp_path):
    shown, report = dry_run(tmp_path, "--world", 4, "--ranks", 0, script=PRELUDE + FSDP)
    memory = report["ranks"][0]["step_memory"]
    assert memory["other"] < memory["weights"] / 4
    *_, first_pass, second_pass = map(int, shown.split()[:4])
    assert second_pass - first_pass < memory["gradients"] / 2
