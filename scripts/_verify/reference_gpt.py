"""`verify` with no script: one step of the reference GPT, compared with one process's."""

import argparse

from torch import nn

import layers
import parallel_state as ps

from .._gpt import Text, Trainer
from .._job import Job
from .._terminal import print_labelled
from .._train import describe_run


def verify_reference_gpt(flags: argparse.Namespace, text: Text, job: Job) -> int:
    """One rank's part. Rank 0 prints the result, and all return the exit status."""
    is_rank_0 = job.context.rank == 0
    # In fp32 unless asked, even on a GPU: bf16's rounding would hide small faults.
    exact = argparse.Namespace(**{**vars(flags), "fp8": "off", "dtype": flags.dtype or "fp32"})
    if is_rank_0:
        facts = describe_run(flags, job, exact.dtype)
        facts["model"] += f"; {flags.batch} x {flags.seq_len} tokens"
        print_labelled(facts.items())
    checks = {"": exact}
    # FP8 matches only loosely, so the layout must first match closely without it.
    if flags.fp8 != "off":
        in_fp8 = argparse.Namespace(**{**vars(exact), "fp8": flags.fp8, "tolerance": None})
        checks = {"Without FP8:\n": exact, f"With FP8 {flags.fp8}:\n": in_fp8}
    for heading, settings in checks.items():
        try:
            result = _check(settings, text, job)
            status = 0
        except ps.AgreementError as error:
            result = str(error)
            status = 1
        if is_rank_0:
            print(f"\n{heading}{result}", flush=True)
        if status:
            return status
    if job.context.layout.world_size == 1:
        print("\nThat layout is one process too. Name another, such as --tp 2 --pp 2.")
    return 0


def _check(flags: argparse.Namespace, text: Text, job: Job) -> str:
    trainers: list[Trainer] = []

    def build() -> list[nn.Module]:
        trainer = Trainer(flags, text, ps.current() or job.context, job.device)
        trainers.append(trainer)
        # At the first scales of 1, most gradients would round to zero.
        if trainer.manager is not None:
            trainer.compute_gradients(0)
            trainer.manager.update()
            trainer.zero_grad()
        return trainer.model

    return layers.verify(
        build,
        lambda _: trainers[-1].compute_gradients(1),
        tolerance=flags.tolerance,
        optimizer=lambda _: trainers[-1].optimizers,
    )
