"""Choose a layout for a model, or show how one falls on nodes. Needs no torch and no cluster."""

import argparse
import json
import os
from pathlib import Path

from parallel_state import ArgumentError, detect_launch
from parallel_state._launch import job_size
from parallel_state._topology import DEFAULT_ORDER

from .. import _flags
from .._hardware import GPUS_PER_HOST, add_gpu_flags

_LARGEST_WORLD = 2**20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    cluster = parser.add_argument_group("cluster")
    cluster.add_argument(
        "--world",
        type=_flags.bounded(int, 1, _LARGEST_WORLD),
        metavar="N",
        help="ranks in all (default: the job's, or as many as the layout needs)",
    )
    _flags.add_count(cluster, "--gpus-per-node", "GPUs in a node", GPUS_PER_HOST)
    layout = _flags.add_layout_flags(parser)
    _flags.add_count(layout, "--ep", "expert-parallel ranks", 1)
    _flags.add_count(layout, "--etp", "tensor-parallel ranks of an expert (default: --tp)")
    layout.add_argument(
        "--order", default=DEFAULT_ORDER, help=f"the axes, fastest first (default: {DEFAULT_ORDER})"
    )
    parser.set_defaults(tp=None, pp=None, cp=None, ep=None)  # --model searches those not given
    model = parser.add_argument_group(
        "model", "With --model, it lists the layouts that should fit, of the sizes that you give."
    )
    model.add_argument(
        "--model",
        metavar="NAME",
        help="a config.json, its folder, or a name on the Hugging Face Hub",
    )
    _flags.add_count(model, "--seq-len", "tokens in a sample (default: 4096)")
    _flags.add_count(model, "--batch", "samples in a step, over all ranks (default: --world)")
    add_gpu_flags(model)
    output = parser.add_argument_group("output")
    output.add_argument(
        "--rank", type=_flags.bounded(int, 0), metavar="R", help="list this rank's groups"
    )
    output.add_argument("--json", action="store_true", help="print JSON instead of tables")
    output.add_argument("--svg", metavar="FILE", help="draw every node in a picture")


def run(flags: argparse.Namespace) -> int:
    from .._plan import PlacementPlan, advise, layout_or_suggestions, svg, terminal

    _check_kind_of_plan(flags)
    world = flags.world or job_size(os.environ)
    if flags.model is not None:
        if world is None:
            raise ArgumentError("--model needs the number of GPUs. Pass --world too.")
        if detect_launch().rank == 0:
            advise(flags, world)
        return 0
    layout = layout_or_suggestions(flags, world)
    plan = PlacementPlan(layout, flags.gpus_per_node, flags.rank)
    if layout.world_size > _LARGEST_WORLD:
        raise ArgumentError(
            f"This layout has {layout.world_size:,} ranks. Plan at most {_LARGEST_WORLD:,}."
        )
    if detect_launch().rank != 0:
        return 0
    if flags.svg:
        try:
            Path(flags.svg).write_text(svg.draw(plan), encoding="utf-8")
        except OSError as error:
            raise ArgumentError(
                f"--svg {flags.svg} cannot be written: {error.strerror}. Choose another path."
            ) from None
    if flags.json:
        print(json.dumps(plan.as_json()))
    else:
        terminal.show(plan, flags.svg)
    return 0


def _check_kind_of_plan(flags: argparse.Namespace) -> None:
    """Refuse the flags that this kind of plan would ignore."""
    unset: dict[str, object]
    if flags.model is None:
        unset = {"seq_len": None, "batch": None, "gpu": "h100", "memory": None}
        rule = "is for choosing a layout. Pass --model too."
    else:
        unset = {"vpp": 1, "etp": None, "order": DEFAULT_ORDER, "rank": None, "svg": None}
        rule = "does not go with --model. Leave out one of the two."
    for name, value in unset.items():
        if getattr(flags, name) != value:
            raise ArgumentError(f"{_flags.flag_of(name)} {rule}")
