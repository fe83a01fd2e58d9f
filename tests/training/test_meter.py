"""`StepMeter`, and the profiler's ranges."""

import pickle
import time

import pytest
import torch
import torch.distributed as dist
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import layers
import parallel_state as ps
from parallel_state._gpus import gpu_called
from tests import null_gpu
from tests.ranks import on_ranks, run_ranks

WORDS, LENGTH, SAMPLES, NAP = 48, 16, 8, 0.25


def build(tp=1, pp=1, cp=1, ep=1, wrap=layers.data_parallel, device="cpu", **options):
    """A model, and a function that takes one step."""
    ps.initialize_model_parallel(tp, pp, context_parallel_size=cp, expert_model_parallel_size=ep)
    ps.manual_seed(0)
    gpt = layers.GPT(WORDS, 32, 2, 4, device=device, backend="torch", **options)
    model = wrap(gpt)
    optimizer = torch.optim.SGD(model.parameters())
    samples = SAMPLES // ps.get_data_parallel_world_size() // 2
    shape = LENGTH // cp, samples
    pipeline = layers.Pipeline(
        model, lambda y, t: gpt.loss(y, t).mean(), microbatches=2, activation_shape=(*shape, 32)
    )
    tokens = [torch.randint(WORDS, shape, generator=torch.Generator()).to(device)] * 2

    def step():
        pipeline.step(tokens, tokens)
        layers.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return model, step


def flops_per_token(report):
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    return report.flops_per_second * ranks / report.tokens_per_second


WRAPPERS = {
    "ddp": layers.data_parallel,
    "fsdp": lambda model: layers.data_parallel(model, fsdp=True),
}


@pytest.mark.parametrize(
    ("sizes", "wrapper"),
    [({}, "ddp"), ({"tp": 2}, "fsdp"), ({"tp": 2, "pp": 2}, "ddp"), ({"cp": 2, "pp": 2}, "fsdp")],
    ids=str,
)
@on_ranks(4)
def test_it_names_a_rank_that_sleeps(rank, sizes, wrapper):
    model, step = build(**sizes, wrap=WRAPPERS[wrapper])
    meter = layers.StepMeter(model)
    step()

    def nap(place):
        time.sleep(NAP * (rank == sleeper and place == where))

    layer = next(one for one in model.modules() if isinstance(one, layers.LayerNormMLP))
    layer.register_forward_hook(lambda *_: nap("in a layer"))
    for sleeper, where in enumerate(("in a layer", "before", "after", "between steps")):
        for _ in range(3):
            nap("between steps")
            with meter.step(LENGTH * SAMPLES):
                nap("before")
                step()
                nap("after")
        report = meter.report()
        assert (report.steps, report.slowest_rank) == (3, sleeper), where
        assert report.lag_seconds > NAP / 2 and f"slowest rank {sleeper} (+" in str(report)
        assert (report.pipeline_wait_seconds > 0) == ("pp" in sizes)
    assert report.tokens_per_second == pytest.approx(LENGTH * SAMPLES / report.step_seconds)
    assert report.mfu is None and report.peak_memory > 2**20


@on_ranks(2)
def test_it_names_one_under_torchs_own_ddp_with_no_layout(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.BatchNorm1d(4))
    meter = layers.StepMeter(model, flops_per_token=10, peak_flops=5)
    for sleeper in range(2):  # the others wait for rank 0's buffers, and for rank 1's gradients
        with meter.step(torch.tensor(4)):
            time.sleep(NAP * (rank == sleeper))
            model(torch.ones(2, 4)).sum().backward()
        report = meter.report()
        assert report.slowest_rank == sleeper and report.lag_seconds > NAP / 2
    assert report.mfu == pytest.approx(report.tokens_per_second)


@on_ranks(2)
def test_a_wait_between_steps_is_no_work(rank):
    model, step = build(tp=2)
    meter = layers.StepMeter(model)
    for _ in range(2):
        with meter.step(1):
            step()
        time.sleep(NAP * rank)
        with torch.no_grad():
            model(torch.zeros(4, 1, dtype=torch.long))
        with meter.step(1):
            step()
        report = meter.report()
    assert report.slowest_rank == 1 and min(report.lag_seconds, report.between_seconds) > NAP / 4


def test_packed_documents_and_wide_batches_count_with_their_own_length():
    def flops(shape, **packing):
        model = layers.GPT(WORDS, 32, 2, 4)
        meter = layers.StepMeter(model)
        with meter.step(64):
            model(torch.zeros(shape, dtype=torch.long), **packing)
            pickle.loads(pickle.dumps(model))(torch.zeros(2, 1, dtype=torch.long))
        return flops_per_token(meter.report())

    packed = flops((64, 1), cu_seqlens=torch.arange(0, 65, 4))
    assert packed == pytest.approx(flops((4, 16))) == flops((64, 1)) - 6 * 2 * 60 * 32


def counted(rank, sizes, options):
    model, step = build(**sizes, **options)
    meter = layers.StepMeter(model)
    with meter.step(LENGTH * SAMPLES):
        step()
    return flops_per_token(meter.report())


@pytest.mark.parametrize("experts", [0, 4])
def test_the_flops_are_megatrons_on_any_layout(experts):
    options = {"moe": {"num_experts": experts, "top_k": 2}} if experts else {}
    mlp = 2 * 12 * 32**2 + 32 * experts if experts else 8 * 32**2  # the experts have a gate
    expected = 6 * (2 * (4 * 32**2 + mlp + LENGTH * 32) + WORDS * 32)
    for sizes in ({"tp": 2, "pp": 2}, {"cp": 2, "ep": 2 if experts else 1}):
        assert run_ranks(4, counted, sizes, options) == [pytest.approx(expected)] * 4


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_the_flops_of_transformers_models_are_those_that_torch_counts(kind):
    import transformers

    sizes = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "vocab_size": WORDS,
    }
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    config = transformers.AutoConfig.for_model(kind, **sizes, **heads, tie_word_embeddings=True)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    meter, tokens = layers.StepMeter(model), torch.zeros(2, LENGTH, dtype=torch.long)
    with (
        meter.step(tokens.numel()),
        FlopCounterMode(display=False) as counter,
        sdpa_kernel(SDPBackend.MATH),
    ):
        model(input_ids=tokens, labels=tokens).loss.backward()
    masked = 6 * 2 * LENGTH * 32  # torch counts the scores that the causal mask hides too
    expected = counter.get_total_flops() / tokens.numel() - masked
    assert flops_per_token(meter.report()) == pytest.approx(expected, rel=1e-3)


def test_a_wrong_call_is_refused_and_a_failed_step_leaves_nothing():
    model = torch.nn.Linear(2, 2)
    meter = layers.StepMeter(model)
    with pytest.raises(ps.ArgumentError, match="tokens=1.5 is not valid"), meter.step(1.5):
        pass
    with (
        pytest.raises(ps.ArgumentError, match=r"tokens=\[3, 4\]"),
        meter.step(torch.tensor([3, 4])),
    ):
        pass
    with pytest.raises(ps.StateError, match="no steps to report"):
        meter.report()
    with pytest.raises(ps.StateError, match="called inside"), meter.step(1):
        meter.report()
    with pytest.warns(UserWarning, match="has seen no forward pass"):
        meter.report()
    with pytest.raises(ps.ArgumentError, match="peak_flops=0 is not valid"):
        layers.StepMeter(model, peak_flops=0)
    assert not model._forward_hooks


def test_a_compiled_model_stays_one_graph():
    model = torch.nn.Linear(2, 2)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    meter = layers.StepMeter(compiled)
    for _ in range(2):
        with meter.step(4), torch._dynamo.config.patch(error_on_recompile=True):
            compiled(torch.ones(4, 2)).sum().backward()
    assert flops_per_token(meter.report()) == pytest.approx(6 * 4)


@pytest.mark.parametrize(
    ("device", "name"),
    [
        ("NVIDIA A100-SXM4-80GB", "A100"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA H100 PCIe", None),
        ("NVIDIA GB200", None),
    ],
)
def test_a_gpu_is_known_only_if_its_peak_is(device, name):
    assert getattr(gpu_called(device), "name", None) == name


@pytest.mark.gpu(only="null")
@on_ranks(4, backend="nccl")
def test_it_adds_no_wait_for_the_device(rank):
    model, step = build(tp=2, pp=2, wrap=WRAPPERS["fsdp"], device="cuda")
    meter = layers.StepMeter(model)
    for _ in range(5):  # the audit leaves out steps 6 and 7
        step()
    with null_gpu.counting_host_waits() as without:
        step()
    with null_gpu.counting_host_waits() as waits, meter.step(torch.ones((), device="cuda")):
        step()
    report = meter.report()
    assert waits == without and report.mfu > 0 and report.pipeline_wait_seconds > 0
    assert report.peak_memory >= torch.cuda.max_memory_allocated() - 2**12


@on_ranks(4)
def test_a_profiler_sees_the_passes_and_the_collectives(rank):
    _, step = build(tp=2, pp=2)
    with torch.profiler.profile() as profile:
        step()
    names = {event.name.removeprefix("parallel_state::") for event in profile.events()}
    passes = {f"{kind}(stage {rank // 2}, microbatch 1)" for kind in ("forward", "backward")}
    assert passes | {"all_reduce(tp)", "send and recv(pp)"} <= names
