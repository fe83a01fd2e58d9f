"""The whole training step on CUDA and NCCL, against one process."""

import functools
from collections import Counter
from typing import NamedTuple

import pytest
import torch

import layers
import parallel_state as ps
from scripts import _flags  # not by its installed name, as `./run gpu` installs nothing
from scripts._gpt.data import Text
from scripts._gpt.trainer import Trainer
from scripts._main import build_parser
from tests import null_gpu
from tests.ranks import run_ranks

pytestmark = pytest.mark.gpu

SMALL = "--layers 2 --hidden 32 --heads 4 --seq-len 16 --batch 4 --dropout 0.1"
STEPS = range(1, 5)  # the audit looks at each of these, and not at the next


class Result(NamedTuple):
    """`updates` are what the steps have added to the weights, and `gradients` the next step's."""

    curve: torch.Tensor
    updates: dict
    gradients: dict
    host_waits: Counter


def flags_of(arguments):
    return build_parser().parse_args(["train", *SMALL.split(), *arguments.split()])


def make_trainer(arguments, device):
    flags = flags_of(arguments)
    context = ps.create_context(
        _flags.layout_of(flags, None), hierarchical_context_parallel_sizes=_flags.cp_levels(flags)
    )
    if null_gpu.GPU and not (flags.sequence_parallel or flags.cp_comm == "p2p"):
        flags.backend = "torch"  # Triton's interpreter is too slow for every layout
    if device == "cuda":
        device = torch.device("cuda", torch.cuda.current_device())
    return Trainer(flags, Text(None, flags.seq_len, flags.seed), context, torch.device(device))


def take_steps(trainer, steps):
    return torch.tensor([trainer.train(step, 3e-3) for step in steps])


def whole_weights(trainer):
    state = layers.full_state_dict(trainer.model)
    return {name: x.to("cpu", torch.float64) for name, x in state.items() if "fp8_meta" not in name}


def train_on_rank(rank, arguments, device, param_dtype):
    if param_dtype is not None:
        layers.data_parallel = functools.partial(layers.data_parallel, param_dtype=param_dtype)
    trainer = make_trainer(arguments, device)
    before = whole_weights(trainer)
    curve = take_steps(trainer, STEPS)
    updates = {name: x - before[name] for name, x in whole_weights(trainer).items()}

    with null_gpu.counting_host_waits() as host_waits:
        trainer.compute_gradients(STEPS.stop)
        layers.clip_grad_norm_(trainer.model, 1e9)
        for part in filter(None, [trainer.manager, trainer.balancer]):
            part.update()
        for optimizer in trainer.optimizers:
            optimizer.step()
    with torch.no_grad():  # so that they are gathered as weights are
        for parameter in (p for chunk in trainer.model for p in chunk.parameters()):
            parameter.copy_(parameter.grad)
    return Result(curve, updates, whole_weights(trainer), host_waits)


@functools.cache
def train(arguments, device="cuda", param_dtype=None):
    world_size = _flags.layout_of(flags_of(arguments), None).world_size
    backend = "nccl" if device == "cuda" else "gloo"
    results = run_ranks(
        world_size, train_on_rank, arguments, device, param_dtype, backend=backend, timeout=400
    )
    return results[0]._replace(host_waits=sum((one.host_waits for one in results), Counter()))


def assert_trains_alike(found, expected, *, curve, gradients, updates):
    """The tolerances of tensors are for each one's relative L2 error."""
    torch.testing.assert_close(found.curve, expected.curve, rtol=curve, atol=0)
    for ours, theirs, tolerance in (
        (found.gradients, expected.gradients, gradients),
        (found.updates, expected.updates, updates),
    ):
        assert ours.keys() == theirs.keys()
        errors = {name: (ours[name] - x).norm() / x.norm() for name, x in theirs.items() if x.any()}
        worst = max(errors, key=lambda name: errors[name].nan_to_num(torch.inf))
        print(f"{worst} is off by {errors[worst]:.1e}")
        assert errors[worst] <= tolerance, worst


IN_FLOAT32 = {
    "--tp 2 --sequence-parallel": "",
    "--tp 2 --pp 2": "",
    "--pp 2 --vpp 2 --recompute": "--layers 4",
    "--tp 2 --sequence-parallel --tp-comm-overlap --pp 2 --schedule zero_bubble": "",
    "--pp 2 --schedule zero_bubble --dp 2 --fsdp --recompute": "--experts 4",
    "--dp 2": "",
    "--dp 2 --fsdp": "",
    "--cp 2": "",
    "--cp 2 --cp-comm a2a": "",
    "--cp 2 --cp-comm p2p --pp 2": "",
    "--cp 4 --cp-comm a2a+p2p": "",
    "--ep 2 --dp 4": "--experts 4",
    "--tp 2 --ep 2 --etp 1 --fsdp --dp 2": "--experts 4",
}
IN_BFLOAT16 = {
    "--dp 2 --fsdp": "",
    "--cp 2 --cp-comm p2p": "",
    "--ep 2": "--experts 4 --top-k 4",  # all of them, so that rounding cannot change the choice
    "--tp 2 --sequence-parallel --dp 2": "--optimizer muon",
    "--tp 2 --sequence-parallel": "--fp8 delayed",
    "--tp 2": "--fp8 current",
    "--tp 2 --sequence-parallel --tp-comm-overlap --pp 2 --schedule zero_bubble": "--fp8 current",
    "--dp 2": "--fp8 block",
}


def train_in_float32(layout):
    return train(f"{layout} {IN_FLOAT32[layout]} --dtype fp32")


def train_in_bfloat16(layout):
    param_dtype = torch.bfloat16 if "--fsdp" in layout else None
    return train(f"{layout} {IN_BFLOAT16[layout]} --dtype bf16", param_dtype=param_dtype)


@pytest.mark.parametrize("layout", IN_FLOAT32)
def test_a_layout_trains_as_one_process_on_a_cpu_does(layout):
    expected = train(f"{IN_FLOAT32[layout]} --dtype fp32", "cpu")
    assert_trains_alike(
        train_in_float32(layout), expected, curve=1e-4, gradients=2e-4, updates=2e-3
    )


@pytest.mark.parametrize("layout", IN_BFLOAT16)
def test_a_layout_trains_as_one_process_does_in_bfloat16(layout):
    model = IN_BFLOAT16[layout]
    expected = train(f"{model} --dtype bf16", "cpu")
    # Much of this bias's gradient is rounding error, of which Adam makes whole steps.
    updates = {name: x for name, x in expected.updates.items() if not name.endswith("key_bias")}
    tolerances = {"gradients": 0.05, "updates": 0.25}
    if "--fp8" in model:
        tolerances = {"gradients": 0.25, "updates": 0.5}
    found = train_in_bfloat16(layout)
    found = found._replace(updates={name: found.updates[name] for name in updates})
    assert_trains_alike(found, expected._replace(updates=updates), curve=0.03, **tolerances)


def known_host_waits(flags):
    """Where a step with these flags makes the host wait for the device."""
    layout = _flags.layout_of(flags, None)
    # Torch's DDP times its first ten steps, and then every hundredth.
    is_timed = layout.dp * layout.cp > 1 and layout.pp == 1 and not flags.fsdp
    places = {
        "trainer.py: _batch_of": True,  # the tokens come from pageable memory
        "model_index.py: sum_over_stages": layout.pp > 1,  # whether the stages' ties have changed
        "dispatch.py: of": flags.experts,  # how many tokens each expert gets
        "balancer.py: _require_one_scale": flags.experts,
        "collectives.py: all_reduce": flags.optimizer == "muon",  # which have gradients
        "stage.py: forward": is_timed,
        "ddp.py: __call__": is_timed and flags.experts and layout.dp > layout.ep,
    }
    return {place for place, applies in places.items() if applies}


@pytest.mark.gpu(only="null")
def test_a_step_waits_for_the_device_only_where_it_is_known_to():
    for models, results in ((IN_FLOAT32, train_in_float32), (IN_BFLOAT16, train_in_bfloat16)):
        for layout, model in models.items():
            expected = known_host_waits(flags_of(f"{layout} {model}"))
            assert set(results(layout).host_waits) == expected, (layout, model)


def change_layouts(rank, folder):
    trainer = make_trainer("--dp 2 --fsdp --dtype fp32", "cuda")
    curve = [take_steps(trainer, [1])]
    for step, layout, blocking in ((2, "--tp 2", True), (3, "--pp 2", False)):
        pending = layers.save_checkpoint(
            folder, trainer.model, trainer.optimizers, blocking=blocking
        )
        if pending is not None:
            take_steps(trainer, [step])  # which must not reach the files
        trainer = make_trainer(f"{layout} --dtype fp32", "cuda")
        layers.load_checkpoint(folder, trainer.model, trainer.optimizers)
        curve.append(take_steps(trainer, [step]))
    last = make_trainer("--cp 2 --dtype fp32", "cuda")
    optimizers = {"source_optimizer": trainer.optimizers, "target_optimizer": last.optimizers}
    layers.reshard(trainer.model, last.model, **optimizers)
    return torch.cat([*curve, take_steps(last, [4])])


def test_a_run_goes_on_through_checkpoints_and_reshard(tmp_path):
    found = run_ranks(2, change_layouts, tmp_path, backend="nccl", timeout=400)[0]
    torch.testing.assert_close(found, train(" --dtype fp32", "cpu").curve, rtol=1e-4, atol=0)
