"""As much of the GPU's benchmark as a CPU can reach, and the benchmarks of converted models."""

import sys

import pytest
import torch
import torch.distributed as dist

import layers
import parallel_state as ps
from benchmarks import gpu, manager
from layers._backends.native import Backend
from tests.cli.commands import ENVIRONMENT, run
from tests.ranks import on_ranks

# All that the tests and the product can import, beyond torch, Triton, numpy and pytest.
ABSENT = """
    cloudpickle deepspeed einops hypothesis matplotlib megatron ml_dtypes mpi4py
    parallel_state_cli rich safetensors torchao transformers xdist yaml
"""


def test_the_gpu_benchmark_reports_each_model_against_bf16():
    rows = list(gpu.run("cpu", 16, 32))
    targets = {row.work: row.target for row in rows}
    for recipe in ("current", "delayed"):
        assert targets[f"Linear, 16 x 32 x 64: {recipe}, torch"] == 1.4
        assert targets[f"Block, 16 x 4 x 16: {recipe}, torch"] is None
    assert "Experts, 16 x 4 x 8: current, torch" in targets and len(rows) == 12
    assert all(row.peer.startswith("bf16") and row.ratio for row in rows)


def test_a_wrong_result_is_not_timed(monkeypatch):
    real = Backend.weight_gradient

    def wrong_in_fp8(self, grad, x, dtype):
        return real(self, grad, x, dtype) * (1 if torch.is_tensor(x) else 1.5)

    monkeypatch.setattr(Backend, "weight_gradient", wrong_in_fp8)
    for row in gpu.run("cpu", 16, 32):
        is_bf16 = row.work.endswith("bf16, torch")
        assert (row.ours == gpu.WRONG) != is_bf16 and (
            is_bf16 or "weight: it differs from bf16" in row.peer
        )


@pytest.fixture
def environment(tmp_path):
    """That of a GPU image."""
    pytest.importorskip("triton")
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({ABSENT.split()}))"
    )
    environment = {**ENVIRONMENT, "PYTHON": sys.executable, "PYTHONPATH": str(tmp_path)}
    return {**environment, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}


@pytest.mark.slow
def test_the_gpu_tests_are_found_with_no_other_package(environment, request):
    arguments = ["-m", "pytest", "-m", "gpu", "--collect-only", "-q"]
    found = run(*arguments, command=[sys.executable], env=environment, cwd=request.config.rootpath)
    assert "test_bound_device.py::" in found.stdout


@pytest.mark.slow
def test_the_gpu_report_needs_no_other_package(tmp_path, environment, request):
    run(
        "gpu",
        "--rehearse",
        command=[request.config.rootpath / "run"],
        env=environment,
        cwd=tmp_path,
        timeout=580,
    )
    report = (tmp_path / "gpu-report.md").read_text()
    assert (
        "needs 1 CUDA device" in report and "| Linear, 32 x 64 x 128: delayed, triton |" in report
    )


@pytest.mark.slow
def test_a_managers_update_is_one_collective_whatever_the_depth():
    operations, collectives = manager.run()
    assert operations.ratio == 1 and collectives.ours == "1"


def test_launches_and_bytes_meet_their_targets():
    pytest.importorskip("triton")
    from benchmarks import traffic

    lines = {line.work: line for line in traffic.lines()}
    assert [line.meets_target for line in lines.values() if line.target] == [True] * 4
    # By hand: each of three products moves all three matrices, at two bytes a value.
    values = 4096 * 8192 + 8192 * 16384 + 4096 * 16384
    assert lines["Linear, bf16"].traffic.gigabytes == pytest.approx(3 * 2 * values / 1e9)
    # A cast reads two bytes and writes two layouts. Each matrix is read twice in FP8, and written
    # once in bf16.
    assert lines["Linear, managed delayed"].traffic.gigabytes == pytest.approx(
        (4 + 2 + 2) * values / 1e9
    )


@pytest.mark.slow
def test_tiny_models_are_seeded_and_hide_nothing():
    families = pytest.importorskip("benchmarks.families")
    assert set(families.MIXTURES) < set(families.WELL_KNOWN) < set(families.causal_types())
    ids = torch.arange(2, 66).view(4, 16)
    for model_type in families.WELL_KNOWN:
        model, twin = families.tiny_model(model_type), families.tiny_model(model_type)
        loss = model(ids, labels=ids).loss
        assert loss == twin(ids, labels=ids).loss, model_type
        loss.backward()
        for name, parameter in model.named_parameters():
            assert parameter.std() > 0, (model_type, name)
            assert parameter.grad is not None or not parameter.requires_grad, (model_type, name)
        has_interface = any(hasattr(module, "is_concatenated") for module in model.modules())
        assert has_interface == (model_type in families.MIXTURES), model_type
    with pytest.raises(ValueError, match="A tiny llama would have"):
        families.tiny_model("llama", vocab_size=10**9)


def scale_a_gradient_on_rank_1(model):
    model.model.norm.weight.register_hook(lambda grad: grad * (1 + dist.get_rank() / 1000))


def keep_the_first_weights(model):
    head, first = model.lm_head, model.lm_head.weight.detach().clone()
    head.forward = lambda x: x @ (first + head.weight - head.weight.detach()).T


def ignore_the_mask(model):
    model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"attention_mask": None}), with_kwargs=True
    )


def lose_a_parameter(model):
    weight = model.model.norm.weight.detach()
    del model.model.norm.weight
    model.model.norm.weight = weight


def refuse(model):
    raise ps.LayoutError("No plan.")


FAULTS = [
    (lambda model: None, "matches", ""),
    (scale_a_gradient_on_rank_1, "silently wrong", "model.norm.weight's gradient is off by 0.001"),
    (keep_the_first_weights, "silently wrong", "step 2"),
    (ignore_the_mask, "silently wrong", "step 1: the loss is"),
    (lambda model: model.lm_head.requires_grad_(False), "silently wrong", "has no gradient"),
    (lose_a_parameter, "silently wrong", "model.norm.weight is on no rank"),
    (refuse, "refused", "LayoutError: No plan."),
    (lambda model: model.absent, "fails", "AttributeError"),
]


@pytest.mark.slow
@on_ranks(2)
def test_the_sweep_tells_each_fault_of_a_conversion(rank):
    from benchmarks.convert_sweep import compare

    ps.initialize_model_parallel(2)
    for fault, verdict, reason in FAULTS:

        def parallelize(model, sequence_parallel, fault=fault):
            fault(model)
            return model

        layers.parallelize = parallelize
        outcome = compare("llama")
        assert outcome.verdict.value == verdict and reason in outcome.reason, outcome
    assert compare("llama", num_attention_heads=3).verdict.value == "tiny model does not run"


def refuse_on_rank_0_alone():
    from benchmarks.convert_sweep import Outcome, Verdict

    if dist.get_rank() == 1:
        dist.recv(torch.zeros(1), 0)
    return Outcome(Verdict.REFUSED, "No plan.")


@pytest.mark.slow
def test_the_sweep_counts_a_hang_as_a_failure():
    sweep = pytest.importorskip("benchmarks.convert_sweep")
    verdict, reason = sweep.outcome_on_new_ranks(2, 3, refuse_on_rank_0_alone)
    assert verdict.value == "fails" and "1 of 2 ranks" in reason and "No plan." in reason


@pytest.mark.slow
def test_the_sweep_prints_what_does_not_match(request):
    arguments = ["-m", "benchmarks", "convert_sweep", "--only", "transformers", "--types"]
    printed = run(
        *arguments, "llama", "apertus", command=[sys.executable], cwd=request.config.rootpath
    ).stdout
    # Apertus's plan leaves out the parameters of the activation between a column and a row.
    assert "| TP 2, by transformers | 1 | 0 | 0 | 0 | 1 |" in printed
    assert "| apertus | silently wrong |" in printed and "act_fn" in printed
