"""`parallel-state dry-run`, as a user runs it."""

import json
import os
import re
import sys

import pytest
import torch

from parallel_state_cli._dry_run import build
from parallel_state_cli._main import main
from tests.architecture.sources import ROOT
from tests.cli.commands import COMMAND, TINY, read_log, run, status_of
from tests.dry_run.command import USERS, dry_run, needs_namespaces, on_the_null_gpu
from tests.kernels.common import reuses_fp8_pairs

WITHOUT_GPUS = {**USERS, "CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--world 4 --ranks 0,4 train.py", "--ranks has rank 4, but --world 4 has ranks 0 to 3"),
        ("--world 4 --ranks 0,x train.py", "'x' is not a whole number"),
        ("--world 4 --ranks 0 --values all train.py", "needs the values of all 4 ranks"),
        ("--world 0 train.py", "'0' is not a whole number from 1"),
        ("--world 1000000 --values all train.py", "Choose fewer with --ranks"),
        ("--world 2 --gpu v100 train.py", "invalid choice: 'v100'"),
        ("--world 2 --values none --trace t train.py", "--trace needs the sizes"),
        ("--world 2 --json out --trace ./out train.py", "is the file of --json"),
        ("--world 2 trian.py", "There is no script trian.py"),
        ("--world 2 --json ./train.py train.py", "is the script"),
        ("--world 2 --json no/report train.py", "--json no/report cannot be written"),
    ],
)
def test_a_flag_that_cannot_work_is_refused(flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "execve", lambda *_: pytest.fail("the job was started"))
    (tmp_path / "train.py").write_text("pass")
    assert status_of("dry-run", *flags.split()) == 2 and message in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["pass"]


@pytest.mark.parametrize(("cuda", "said"), [(None, "has no CUDA"), ("12.8", "for CUDA 12.8")])
def test_another_build_of_torch_is_refused(cuda, said, monkeypatch, capsys):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert main(["dry-run", "--world", "2", __file__]) == 2
    error = capsys.readouterr().err
    assert said in error and "`pip install torch`" in error


@on_the_null_gpu
@pytest.mark.parametrize(
    ("compiler", "message"),
    [("no-such-cc", "no `no-such-cc` on PATH"), ("false", "`false` could not compile")],
)
def test_a_missing_or_broken_compiler_is_named(compiler, message, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(build.BuildError, match=message):
        build.build()
    assert not [path for path in tmp_path.rglob("*") if not path.is_dir()]


@on_the_null_gpu
def test_train_follows_the_cpus_curve_down_its_cuda_path(tmp_path):
    flags = ["train", *TINY, "--batch", 4, "--fp8", "delayed", "--dtype", "bf16", "--steps", 12]
    command = ["--world", 4, "--values", "all", "--steps", 12, "-m", "parallel_state_cli", *flags]
    layout = ["--tp", 2, "--pp", 2, "--log-file", "log"]
    shown, report = dry_run(tmp_path, *command, *layout, allow_writes=True)
    assert "TP 2 x PP 2 (torchrun, cuda)" in shown and "kernels  triton" in shown
    assert not report["problems"] and all(rank["sent_bytes"] for rank in report["ranks"])

    shown = run(*flags, "--log-file", tmp_path / "cpu", command=COMMAND, env=WITHOUT_GPUS).stdout
    assert "(local, cpu)" in shown
    found, expected = (read_log(tmp_path / name) for name in ("log", "cpu"))
    for key, tolerance in (("loss", 2e-3), ("grad_norm", 0.05)):
        ours, theirs = ([row[key] for row in log] for log in (found, expected))
        print(key, max(abs(a / b - 1) for a, b in zip(ours, theirs, strict=True)))
        assert ours == pytest.approx(theirs, rel=tolerance)
    assert found[-1]["loss"] < 0.95 * found[0]["loss"]


@on_the_null_gpu
def test_doctor_checks_every_rank_and_group(tmp_path):
    doctor = ["-m", "parallel_state_cli", "doctor", "--tp", 2, "--json"]
    shown, _ = dry_run(tmp_path, "--world", 2, "--values", "all", *doctor)
    found = json.loads(shown.splitlines()[0])
    assert found["ok"] and found["groups"]["tp"]["proved"] and found["fp8"] == "native"
    assert found["backends"]["auto"]["name"] == "triton"


@on_the_null_gpu
def test_the_example_that_changes_its_layout_keeps_the_cpus_curve(tmp_path):
    def losses(shown):
        return [float(line.split()[-1]) for line in shown.splitlines() if line.startswith("step")]

    script = ROOT / "examples/change_layout.py"
    found = losses(dry_run(tmp_path, "--world", 2, "--values", "all", "--steps", 12, script)[0])
    expected = losses(run(script, command=[sys.executable], env=WITHOUT_GPUS).stdout)
    assert len(found) == 12 and found == pytest.approx(expected, rel=1e-5)


LARGE = """
import torch, layers, parallel_state as ps
device = ps.init_distributed().device
ps.initialize_model_parallel(8, 2)
gpt = layers.GPT(32768, 4096, 2, 32, device=device, backend="torch")
model = layers.data_parallel(gpt)
optimizer = torch.optim.AdamW(model.parameters())
pipeline = layers.Pipeline(model, lambda y, t: gpt.loss(y, t).mean(), microbatches=4)
checkpoints = layers.Checkpoints("run", keep=1)
assert checkpoints.load_latest(model, optimizer) is None
with ps.watchdog(60):
    for step in range(2):
        tokens = list(torch.randint(32768, (4, 8192, 1)).to(device))
        with torch.autocast("cuda", torch.bfloat16):
            loss = pipeline.step(tokens, tokens, step=step)
        assert layers.clip_grad_norm_(model, 1.0).isfinite()
        optimizer.step()
        checkpoints.save(step, model, optimizer, blocking=bool(step))
print("parameters", sum(p.numel() for p in model.parameters()))
"""


@on_the_null_gpu
def test_some_ranks_of_a_large_job_run_and_save_no_guessed_weights(tmp_path):
    env = {**USERS, "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    flags = "--world", 512, "--ranks", "0,1,256,257"
    shown, report = dry_run(tmp_path, *flags, script=LARGE, allow_writes=True, env=env)
    assert "The script ran to its end on ranks 0-1, 256-257 of 512" in shown
    assert [rank["rank"] for rank in report["ranks"]] == [0, 1, 256, 257]
    parameters = min(int(line.split()[1]) for line in shown.splitlines() if "parameters" in line)
    for rank in report["ranks"]:  # weights, gradients and two moments
        assert 16 * parameters < rank["peak_allocated"] <= rank["peak_reserved"] < 4 * 2**30
    assert "train.py:16" in report["ranks"][0]["last_step"]["host_waits"]
    assert not (tmp_path / "run").exists()


MUON = """
import torch, layers, parallel_state as ps
device = ps.init_distributed().device
ps.initialize_model_parallel()
matrices = [torch.nn.Linear(4096, 4096, bias=False, device=device) for _ in range(8)]
model = layers.data_parallel(torch.nn.Sequential(*matrices))
optimizer = layers.WholeTensorOptimizer(model, torch.optim.Muon, lr=0.02)
model(torch.ones(8, 4096, device=device)).sum().backward()
for _ in range({steps}):
    optimizer.step()
"""


@on_the_null_gpu
def test_no_rank_sends_more_than_twice_the_model_in_a_whole_tensor_step_at_dp_64(tmp_path):
    def sent(steps):
        flags = "--world", 64, "--ranks", "0,7,8,63"
        report = dry_run(tmp_path, *flags, script=MUON.format(steps=steps))[1]
        return torch.tensor([rank["sent_bytes"] for rank in report["ranks"]])

    models = (sent(2) - sent(1)) / (8 * 4096**2 * 4)
    print(models)
    assert 0 < models.max() <= 2


COMPILED = """
import torch, layers
from torch._inductor.utils import run_and_get_code
options = {"num_gqa_groups": 2, "hidden_dropout": 0, "attention_dropout": 0}
layer = layers.TransformerLayer(64, 64, 4, params_dtype=torch.bfloat16, device="cuda", **options)
x = torch.ones(64, 2, 64, dtype=torch.bfloat16, device="cuda")
y, (code, *_) = run_and_get_code(torch.compile(layer, fullgraph=True), x)
assert "@triton.jit" in code and "cc=90" in code
y.sum().backward()
layer(x)
"""


@on_the_null_gpu
def test_inductor_and_triton_compile_for_the_gpu_and_leave_the_users_caches_alone(tmp_path):
    caches = {
        name: str(tmp_path / name) for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
    }
    flags = "--world", 1, "--values", "none"
    dry_run(tmp_path, *flags, script=COMPILED, env={**USERS, **caches}, allow_writes=True)
    assert {path.name for path in tmp_path.iterdir()} == {"train.py", "report.json"}
    assert any((build.cache_folder() / "triton").rglob("triton_*.cubin"))


COMPILED_IN_FP8 = """
import torch, fp8, layers
layer = layers.LayerNormMLP(256, 512, params_dtype=torch.bfloat16, device="cuda")
x = torch.ones(512, 256, dtype=torch.bfloat16, device="cuda", requires_grad=True)
for recipe in (fp8.Float8CurrentScaling(), fp8.Float8BlockScaling()):
    with fp8.autocast(recipe=recipe):
        y = torch.compile(layer, fullgraph=True)(x)
    y.backward(torch.ones_like(y))
"""


@on_the_null_gpu
def test_inductor_runs_fp8_with_casts_that_avoid_what_ptxas_miscompiles(tmp_path):
    env = {**USERS, "XDG_CACHE_HOME": str(tmp_path / "cache")}
    flags = "--world", 1, "--values", "none"
    dry_run(tmp_path, *flags, script=COMPILED_IN_FP8, env=env, allow_writes=True)
    kernels = {path: path.read_text() for path in tmp_path.rglob("triton_*.ptx")}
    assert any("satfinite" in ptx for ptx in kernels.values())
    assert not [path.name for path, ptx in kernels.items() if reuses_fp8_pairs(ptx)]


@on_the_null_gpu
def test_the_manuals_hang_is_reported_as_it_says(tmp_path):
    page = (ROOT / "docs/debugging.md").read_text()
    (script,) = re.findall(r'^```py title="logs.py"\n(.*?)^```', page, re.S | re.M)
    ((flags, expected),) = re.findall(
        r"^\$ parallel-state dry-run (.*?)\n(.*?)^```", page, re.S | re.M
    )
    (tmp_path / "logs.py").write_text(script)
    assert dry_run(tmp_path, *flags.split(), status=1)[0] == expected


LOGS_ON_ONE_RANK = """
import os, torch, torch.distributed as dist
dist.init_process_group("nccl")
torch.cuda.set_device(dist.get_rank())
loss = torch.ones(1, device="cuda")
dist.all_reduce(loss)
if dist.get_rank() == 0:
    {}
dist.barrier()
"""


@on_the_null_gpu
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("dist.broadcast(loss, 0)", "rank 0 calls broadcast(root 0) of 1 float32 at train.py:8"),
        ("1 / 0", 'Rank 0 failed:\nTraceback (most recent call last):\n  File "train.py", line 8'),
        ("dist.group.WORLD.get_group_store().get('x')", "each rank has a store of its own"),
        ("os.kill(os.getpid(), 9)", "Rank 0 was killed by SIGKILL"),
    ],
)
def test_a_fault_ends_the_job_and_is_named(fault, message, tmp_path):
    script = LOGS_ON_ONE_RANK.format(fault)
    shown, report = dry_run(tmp_path, "--world", 4, "--ranks", "0,1", script=script, status=1)
    (problem,) = report["problems"]
    assert message in problem and problem in shown


GOES_ON_ALONE = """
import threading, time, torch, torch.distributed as dist
dist.init_process_group("nccl")
torch.cuda.set_device(dist.get_rank())
texts = [None, None]
dist.all_gather_object(texts, "x" * 10**6)
total = torch.ones(1, device="cuda")
dist.all_reduce(total)
if dist.get_rank() == 1:
    threading.Timer(1, lambda: print(len(texts[0]), total.item())).start()
"""


@on_the_null_gpu
def test_a_thread_gets_its_values_after_other_ranks_and_its_script_have_ended(tmp_path):
    assert "1000000 2.0" in dry_run(tmp_path, "--world", 2, script=GOES_ON_ALONE)[0]


WRITES = """
import os, pathlib, socket, tempfile
kept = pathlib.Path("kept")
kept.write_text("guessed")
os.remove("deleted")
pathlib.Path("new").write_text(kept.read_text())
tempfile.TemporaryFile().close()
assert os.statvfs("/usr").f_flag & os.ST_RDONLY
assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == []
"""


@on_the_null_gpu
@needs_namespaces
def test_the_script_changes_no_file(tmp_path):
    folder = tmp_path / "a folder, with: odd characters"
    folder.mkdir()
    for name in ("kept", "deleted"):
        (folder / name).write_text("real")
    dry_run(folder, "--world", 1, "--values", "none", script=WRITES)
    assert {path.name for path in folder.iterdir()} == {
        "kept",
        "deleted",
        "train.py",
        "report.json",
    }
    assert (folder / "kept").read_text() == "real"


SAVES = """
import pathlib, torch, layers
layers.save_checkpoint("saved", torch.nn.Linear(2, 2))
pathlib.Path("own").touch()
"""


@on_the_null_gpu
def test_without_a_sandbox_our_own_saves_still_touch_no_file(tmp_path):
    dry_run(tmp_path, "--world", 1, "--values", "all", script=SAVES, allow_writes=True)
    assert {path.name for path in tmp_path.iterdir()} == {"own", "train.py", "report.json"}


@on_the_null_gpu
@needs_namespaces
def test_a_host_without_namespaces_gets_a_refusal(tmp_path):
    forbid = 'echo 0 >/proc/sys/user/max_user_namespaces && exec "$@"'  # inside the new namespace
    (tmp_path / "train.py").write_text("open('ran', 'w')")
    host = ["unshare", "-Ur", "sh", "-c", forbid, "sh", *COMMAND, "dry-run", "--world", 1]
    refused = run("train.py", command=host, cwd=tmp_path, env=USERS, status=2)
    assert "Pass --allow-writes" in refused.stderr and not (tmp_path / "ran").exists()
