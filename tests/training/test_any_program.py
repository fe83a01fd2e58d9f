"""Random programs of ordinary actions: each ends in one process's weights, or in an error of ours.

PROGRAMS=1000-1500 in the environment runs those seeds instead.
"""

import copy
import os
import random
from functools import partial
from typing import NamedTuple

import pytest
import torch

import layers
import parallel_state as ps
from tests.ranks import run_ranks
from tests.training.common import (
    alone,
    chunks_of_gpt,
    mean_loss,
    microbatches,
    parameters_of,
    place_in,
    start,
)

LAYOUTS = [
    {},
    {"instances": 2},
    {"tp": 2},
    {"cp": 2},
    {"pp": 2},
    {"pp": 2, "vpp": 2},
    {"tp": 2, "pp": 2},
    {"tp": 2, "cp": 2},
    {"cp": 2, "pp": 2},
]
WRAPPERS = [
    {},
    {},
    {"fsdp": True},
    {"fsdp": True, "reshard_after_forward": False},
    {"param_dtype": torch.float64},
]
PARTS = ["embedding.", "final_norm.", "layers.0.", "layers.3.", "layer_norm_", "fc1_weight"]
ACTIONS = {  # with the values of their argument
    "accumulate": range(100),
    "update": [True, False],
    "evaluate": [True, False],
    "freeze": PARTS,
    "thaw": PARTS,
    "cast": [None],
    "copy": [None],
    "reload": [True, False],
    "recompute": [True, False],
    "make_optimizers": [None],
    "make_pipeline": [True, False],
    "clear": [True, False],
}
BATCH = 6  # programs on one set of ranks


class Program(NamedTuple):
    sizes: dict
    wrapper: dict
    sequence_parallel: bool
    by_hand: bool  # without a Pipeline, where there is one stage
    optimizer: str
    is_optimizer_early: bool
    frozen: list
    actions: list


def draw(seed):
    dice = random.Random(seed)
    actions = []
    for _ in range(3):
        for name in ("accumulate", "update"):
            for chosen in (*dice.choices(list(ACTIONS), k=dice.randrange(3)), name):
                actions.append((chosen, dice.choice(ACTIONS[chosen])))
    return Program(
        sizes=dice.choice(LAYOUTS),
        wrapper=dice.choice(WRAPPERS),
        sequence_parallel=dice.random() < 0.5,
        by_hand=dice.random() < 0.5,
        optimizer=dice.choice(["SGD", "AdamW", "Adafactor"]),
        is_optimizer_early=dice.random() < 0.15,
        frozen=dice.sample(PARTS, dice.randrange(2)),
        actions=actions,
    )


class OneProcess:
    """What each action means, in plain torch."""

    def __init__(self, program, folder):
        self.program, self.folder = program, folder
        self.chunks = self.build()
        for part in program.frozen:
            self.freeze(part)
        self.make_optimizers()
        self.wrap()
        if not program.is_optimizer_early:
            self.make_optimizers()

    def run(self):
        for name, argument in self.program.actions:
            getattr(self, name)(argument)
        return layers.full_state_dict(self.chunks)

    def build(self):
        return chunks_of_gpt(dropout=0.1, sequence_parallel=self.program.sequence_parallel)

    def named_parameters(self):
        return [pair for chunk in self.chunks for pair in chunk.named_parameters()]

    def for_matrices(self, matrices):
        return torch.optim.Adafactor(matrices, lr=0.02)

    def make_optimizers(self, _=None):
        parameters = parameters_of(self.chunks)
        if self.program.optimizer == "SGD":
            self.optimizers = [torch.optim.SGD(parameters, 0.1, momentum=0.9)]
        elif self.program.optimizer == "AdamW":  # a small eps would magnify rounding errors
            self.optimizers = [torch.optim.AdamW(parameters, 0.01, eps=1e-4)]
        else:
            others = torch.optim.SGD([p for p in parameters if p.dim() < 2], 0.1)
            self.optimizers = [self.for_matrices([p for p in parameters if p.dim() == 2]), others]

    def accumulate(self, seed):
        (inputs,), (targets,) = microbatches(seed, 1)
        with ps.rng.batch(seed, 0):
            mean_loss(self.chunks[0](inputs), targets).backward()

    def clip(self):
        torch.nn.utils.clip_grad_norm_(parameters_of(self.chunks), 0.5)

    def update(self, to_none):
        self.clip()
        for optimizer in self.optimizers:
            optimizer.step()
        self.clear(to_none)

    def clear(self, to_none):
        for optimizer in self.optimizers:
            optimizer.zero_grad(to_none)

    def freeze(self, part, trains=False):
        for name, parameter in self.named_parameters():
            if part in name:
                parameter.requires_grad_(trains)

    def thaw(self, part):
        self.freeze(part, trains=True)

    def cast(self, _):
        for chunk in self.chunks:
            chunk.float().double()

    def copy(self, _):
        self.chunks = copy.deepcopy(self.chunks)  # which has no gradients
        self.wrap()
        self.make_optimizers()

    def reload(self, anew):
        if anew:
            self.clear(to_none=True)

    def do_nothing(self, _=None):
        pass

    wrap = evaluate = recompute = make_pipeline = do_nothing


class OnLayout(OneProcess):
    """The same actions, as a user of the library writes them."""

    def wrap(self):
        self.model = [layers.data_parallel(chunk, **self.program.wrapper) for chunk in self.chunks]
        self.make_pipeline(deferred=False)

    def make_pipeline(self, deferred):
        self.pipeline = layers.Pipeline(self.model, mean_loss, microbatches=2, deferred=deferred)

    @property
    def by_hand(self):
        return self.program.by_hand and "pp" not in self.program.sizes

    def for_matrices(self, matrices):
        return layers.WholeTensorOptimizer(self.chunks, torch.optim.Adafactor, matrices, lr=0.02)

    def accumulate(self, seed):
        inputs, targets = microbatches(seed, 2)
        size = inputs[0].shape[1]
        first = 2 * size * place_in("dp")[0]
        if not self.by_hand:
            self.pipeline.step(inputs, targets, step=seed, first_sample=first)
            return
        for number in range(2):
            with ps.rng.batch(seed, first + number * size):
                mean_loss(self.model[0](inputs[number]), targets[number]).backward()

    def evaluate(self, with_loss):
        inputs, targets = microbatches(0, 2)
        if self.by_hand:
            with torch.no_grad():
                self.model[0].eval()(inputs[0])
            self.model[0].train()
        elif with_loss:
            self.pipeline.evaluate(inputs, targets)
        else:
            self.pipeline.predict(inputs)

    def clip(self):
        layers.clip_grad_norm_(self.model, 0.5)

    def recompute(self, recomputes):
        for chunk in self.chunks:
            chunk.recompute = recomputes

    def copy(self, _):
        if not self.program.wrapper:
            super().copy(None)
            return
        weights = layers.full_state_dict(self.model)  # FSDP2 refuses a deep copy
        self.build_anew()
        layers.load_full_state_dict(self.model, weights)

    def reload(self, anew):
        layers.save_checkpoint(self.folder, self.model, self.optimizers)
        if anew:
            self.build_anew()
        layers.load_checkpoint(self.folder, self.model, self.optimizers)

    def build_anew(self):
        trains = [parameter.requires_grad for parameter in parameters_of(self.chunks)]
        self.chunks = self.build()
        for parameter, flag in zip(parameters_of(self.chunks), trains, strict=True):
            parameter.requires_grad_(flag)
        self.wrap()
        self.make_optimizers()


def outcomes(rank, seeds, folder):
    """For each program, None if it was right, or else our error."""
    found = []
    for seed in seeds:
        program = draw(seed)
        start(**program.sizes)
        try:
            weights = OnLayout(program, folder).run()
        except (ps.ParallelStateError, ps.LayoutWarning) as error:
            found.append(f"{seed}: {error}")
            continue
        except Exception as error:
            raise AssertionError(f"{seed}: {program}") from error
        if rank == 0:
            expected = alone(lambda program=program: OneProcess(program, folder).run())
            message = partial("{}: {}\n{}".format, seed, program)
            torch.testing.assert_close(weights, expected, rtol=1e-7, atol=1e-9, msg=message)
        found.append(None)
    return found


FIRST, END = map(int, os.environ.get("PROGRAMS", "0-6").split("-"))


@pytest.mark.slow
@pytest.mark.parametrize("first", range(FIRST, END, BATCH))
def test_a_program_trains_the_model_of_one_process_or_is_told_why_not(first, tmp_path):
    seeds = range(first, min(END, first + BATCH))
    by_rank = run_ranks(4, outcomes, seeds, tmp_path)
    for seed, errors in zip(seeds, zip(*by_rank, strict=True), strict=True):
        assert all(errors) or not any(errors), errors
        assert not any(errors) or draw(seed).wrapper, errors[0]
    print(*filter(None, by_rank[0]), sep="\n")
