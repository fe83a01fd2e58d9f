"""The flags that several commands share, and the layout that they ask for.

No flag may be a prefix of one of torchrun's, which torchrun would take for its own.
"""

import argparse
import math
from collections.abc import Callable

from parallel_state import Layout, LayoutError
from parallel_state._topology import DEFAULT_ORDER

RECIPES = ("off", "delayed", "current", "block", "mxfp8")
BACKENDS = ("auto", "te", "triton", "apex", "torch")
CP_COMM_TYPES = ("all_gather", "p2p", "a2a", "a2a+p2p")
_LONGEST_TIMEOUT = 10**9  # torch counts it in nanoseconds, in 64 bits


def bounded(
    kind: Callable[[str], float], least: float, most: float = math.inf
) -> Callable[[str], float]:
    """An argparse type for a finite number in a range."""

    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most or value == math.inf:
            span = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a {'whole ' if kind is int else ''}number {span}"
            )
        return value

    return parse


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def add_count(
    group: argparse._ActionsContainer, flag: str, meaning: str, default: int | None = None
) -> None:
    """Add a flag that takes a whole number of at least 1. Its help shows any `default`."""
    if default is not None:
        meaning += f" (default: {default})"
    group.add_argument(flag, type=bounded(int, 1), default=default, metavar="N", help=meaning)


def add_layout_flags(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    parser.set_defaults(ep=None, etp=None, order=DEFAULT_ORDER)  # where they have no flags
    group = parser.add_argument_group("layout")
    add_count(group, "--tp", "tensor-parallel ranks", 1)
    add_count(group, "--pp", "pipeline stages", 1)
    add_count(group, "--vpp", "interleaved model chunks on each stage", 1)
    add_count(group, "--cp", "context-parallel ranks", 1)
    add_count(group, "--dp", "data-parallel ranks (default: those left over, or the fewest)")
    group.add_argument(
        "--sequence-parallel",
        action="store_true",
        help="split the sequence among the --tp ranks too",
    )
    return group


def add_timeout_flag(
    group: argparse._ActionsContainer,
    default: float,
    meaning: str = "longest wait for another rank",
) -> None:
    group.add_argument(
        "--timeout",
        type=bounded(float, 0.1, _LONGEST_TIMEOUT),
        default=default,
        metavar="SECONDS",
        help=f"{meaning} (default: {default:g})",
    )


def add_model_flags(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    """Add the flags of the reference GPT and of its training. Returns the training's group."""
    model = parser.add_argument_group(
        "model", "The defaults suit every power-of-two layout of up to 8 ranks."
    )
    add_count(model, "--layers", "transformer layers", 8)
    add_count(model, "--hidden", "hidden size", 64)
    add_count(model, "--heads", "attention heads", 8)
    add_count(model, "--seq-len", "bytes in a sample", 64)
    add_count(model, "--batch", "samples in a step, over all ranks", 16)
    add_count(
        model,
        "--window",
        "positions that a token attends to, its own included (default: all earlier ones)",
    )
    add_count(model, "--micro-batch", "samples in a microbatch (default: what suits --pp)")
    _add_expert_flags(parser)
    return _add_training_flags(parser)


def _add_training_flags(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    training = parser.add_argument_group("training")
    training.add_argument(
        "--fp8", choices=RECIPES, default="off", help="the FP8 recipe (default: off)"
    )
    training.add_argument(
        "--backend", choices=BACKENDS, default="auto", help="the layers' kernels (default: auto)"
    )
    training.add_argument(
        "--dtype",
        choices=("fp32", "bf16"),
        help="of the products (default: bf16 on a GPU, fp32 on a CPU)",
    )
    training.add_argument(
        "--optimizer",
        choices=("adamw", "muon"),
        default="adamw",
        help="muon takes the layers' matrices, and leaves the rest to adamw (default: adamw)",
    )
    training.add_argument(
        "--seed",
        type=bounded(int, 0, 2**64 - 1),
        default=0,
        metavar="N",
        help="for weights, dropout and data",
    )
    training.add_argument(
        "--dropout",
        type=bounded(float, 0, 1),
        default=0.0,
        metavar="P",
        help="hidden and attention dropout",
    )
    training.add_argument(
        "--data",
        metavar="FILE",
        help="a text file, read as bytes (default: Python's own help topics)",
    )
    training.add_argument(
        "--recompute", action="store_true", help="recompute activations in the backward pass"
    )
    training.add_argument(
        "--tp-comm-overlap",
        action="store_true",
        help="run the collectives of --sequence-parallel beside their products",
    )
    training.add_argument(
        "--schedule",
        choices=("1f1b", "zero_bubble"),
        default="1f1b",
        help="the pipeline's (default: 1f1b)",
    )
    training.add_argument(
        "--cp-comm",
        choices=CP_COMM_TYPES,
        default="all_gather",
        help="how the --cp ranks share keys and values (default: all_gather)",
    )
    training.add_argument(
        "--fsdp", action="store_true", help="shard with FSDP2 instead of replicating with DDP"
    )
    add_timeout_flag(training, default=600.0)
    return training


def _add_expert_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("experts")
    add_count(group, "--experts", "make every MLP a mixture of this many")
    add_count(group, "--top-k", "experts of each token (default: 2, or all)")
    group.add_argument(
        "--balance",
        choices=("aux", "bias", "none"),
        help="by a small auxiliary loss, or by a bias on the choice (default: aux)",
    )
    add_count(group, "--ep", "ranks that share out the experts (default: 1)")
    add_count(group, "--etp", "tensor-parallel ranks of an expert (default: --tp)")


def settle_expert_flags(flags: argparse.Namespace) -> None:
    """Fill in the defaults that go with --experts, or refuse flags that need it."""
    if flags.experts is not None:
        flags.top_k = flags.top_k or min(2, flags.experts)
        flags.balance = flags.balance or "aux"
        return
    for name in ("top_k", "balance", "ep", "etp"):
        if (value := getattr(flags, name)) is not None:
            raise LayoutError(
                f"{flag_of(name)} {value} is for a mixture of experts, but the model "
                "has none. Pass --experts too."
            )


def fewest_ranks(flags: argparse.Namespace) -> int:
    """The smallest world for the sizes in the flags. With --dp, it is the only one."""
    replica = flags.tp * flags.cp
    expert_replica = (flags.etp or flags.tp) * (flags.ep or 1)
    stage = replica * flags.dp if flags.dp else math.lcm(replica, expert_replica)
    return stage * flags.pp


def layout_of(flags: argparse.Namespace, world_size: int | None) -> Layout:
    """The layout that the flags ask for, on `world_size` ranks or on as many as it needs."""
    needed = fewest_ranks(flags)
    if world_size is not None and flags.dp is not None and needed != world_size:
        raise LayoutError(
            f"--tp {flags.tp} x --pp {flags.pp} x --cp {flags.cp} x --dp {flags.dp} needs {needed} "
            f"ranks, but the job has {world_size}. Start {needed}, or leave --dp out to use those "
            "left over."
        )
    return Layout(
        world_size or needed,
        tp=flags.tp,
        pp=flags.pp,
        cp=flags.cp,
        ep=flags.ep or 1,
        etp=flags.etp or flags.tp,
        vpp=flags.vpp if flags.vpp > 1 else None,
        order=flags.order,
    )


def cp_levels(flags: argparse.Namespace) -> list[int] | None:
    """The CP sizes for "a2a+p2p": the fewest ranks above 1 that split the heads, and the rest."""
    if flags.cp_comm != "a2a+p2p":
        return None
    common = math.gcd(flags.cp, flags.heads // flags.tp)
    inner = next((ranks for ranks in range(2, common + 1) if common % ranks == 0), 1)
    return [inner, flags.cp // inner]
