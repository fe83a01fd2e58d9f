"""Mixed precision on FSDP2: memory beside Megatron's formula, and a step beside DeepSpeed's."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

import layers
import parallel_state as ps
from layers._checks.audit import hooks
from parallel_state._peers.audit_channel import PERIOD

from .harness import Row, deepspeed, duration, on_ranks, race, versus, with_peak_memory

VOCAB = 256
# Without AVX-512, torch's bf16 products are so slow that a step of 256 tokens takes minutes.
_TOKENS = 256 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 2
_MMAP_THRESHOLD = -3  # of glibc's `mallopt`


def run() -> Iterator[Row]:
    for ranks in (1, 2, 4, 8):
        ours = on_ranks(ranks, _bytes_a_parameter)
        formula = 6 + 12 / ranks
        peer = f"Megatron's 6 + 12/DP: {formula:g}"
        yield Row(f"Peak bytes a parameter, DP {ranks}", f"{ours:.1f}", peer, formula / ours, 0.91)
    for microbatches in (16, 4):
        times = on_ranks(2, _time_steps, microbatches)
        work = f"A bf16 step at DP 2, {microbatches} microbatches of {_TOKENS} tokens"
        yield versus(work, times, "DeepSpeed ZeRO-1", 0.91)
    audits = times["audit"] / PERIOD
    peer = f"the step: {duration(times['ours'])}"
    yield Row("... the audit, on average", duration(audits), peer, times["ours"] / audits, 100)


def _our_step(model: layers.GPT, microbatches: int, length: int) -> Callable[[], None]:
    layers.data_parallel(model, param_dtype=torch.bfloat16, reshard_after_forward=False)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    tokens = microbatches * length * dist.get_world_size()
    pipeline = layers.Pipeline(
        model,
        lambda logits, target: model.loss(logits, target).sum() / tokens,
        microbatches=microbatches,
    )
    batches = _batches(microbatches, length)

    def step() -> None:
        optimizer.zero_grad()
        pipeline.step([batch[:-1] for batch in batches], [batch[1:] for batch in batches])
        layers.clip_grad_norm_(model, 1.0)
        optimizer.step()

    return step


def _audited_step(model: layers.GPT) -> Callable[[], None]:
    """The audit alone: a step of an optimiser that does nothing, and is audited every time."""

    class Idle(torch.optim.Optimizer):
        def step(self, closure: Any = None) -> Any:
            pass

    optimizer = Idle(model.parameters(), {})

    def step() -> None:
        with mock.patch.object(hooks, "is_audited", return_value=True):
            optimizer.step()

    return step


def _deepspeed_step(model: layers.GPT, microbatches: int, length: int) -> Callable[[], None]:
    initialize = deepspeed().initialize
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": microbatches,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": True},
        "data_types": {"grad_accum_dtype": "fp32"},
        "zero_optimization": {"stage": 1},
    }
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    with contextlib.redirect_stdout(None):
        engine, *_ = initialize(model=model, optimizer=optimizer, config=config)
    batches = _batches(microbatches, length)

    def step() -> None:
        for batch in batches:
            engine.backward(model.loss(engine(batch[:-1]), batch[1:]).mean())
            engine.step()

    return step


def _batches(microbatches: int, length: int) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(dist.get_rank())
    return list(torch.randint(VOCAB, (microbatches, length + 1, 1), generator=generator))


def _bytes_a_parameter() -> float:
    """The resident peak of building a model and two steps. Few tokens leave activations out."""
    ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 2**14)  # so that a freed tensor is not resident
    ps.initialize_model_parallel()
    sizes = []

    def train(num_layers: int) -> None:
        model = layers.GPT(VOCAB, 384, num_layers, 6)
        sizes.append(sum(parameter.numel() for parameter in model.parameters()))
        step = _our_step(model, microbatches=4, length=4)
        step()
        step()

    train(1)  # torch loads its code
    _, megabytes = with_peak_memory(lambda: train(32))
    return megabytes * 2**20 / sizes[-1]


def _time_steps(microbatches: int) -> dict[str, float]:
    ps.initialize_model_parallel()
    ours, theirs = (layers.GPT(VOCAB, 512, 8, 8) for _ in range(2))
    contenders: dict[str, Any] = {
        "ours": _our_step(ours, microbatches, length=_TOKENS),
        "DeepSpeed ZeRO-1": _deepspeed_step(theirs, microbatches, length=_TOKENS),
        "audit": _audited_step(ours),
    }
    for _ in range(8):  # most of the first steps are audited, which has a row of its own
        contenders["ours"]()
    return race(contenders, rounds=15, wait=dist.barrier)
