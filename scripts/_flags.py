"""The flags that several commands share.

No flag may be a prefix of one of torchrun's, which would take it.
"""

import argparse
import math
from collections.abc import Callable

from parallel_state import Layout, LayoutError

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


size = bounded(int, 1)


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def add_layout_flags(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("layout")
    group.add_argument("--tp", type=size, default=1, metavar="N", help="tensor-parallel ranks")
    group.add_argument("--pp", type=size, default=1, metavar="N", help="pipeline stages")
    group.add_argument(
        "--vpp", type=size, default=1, metavar="N", help="interleaved model chunks on each stage"
    )
    group.add_argument("--cp", type=size, default=1, metavar="N", help="context-parallel ranks")
    group.add_argument(
        "--dp",
        type=size,
        metavar="N",
        help="data-parallel ranks (default: those left over, or the fewest)",
    )
    group.add_argument(
        "--sequence-parallel",
        action="store_true",
        help="split the sequence among the --tp ranks too",
    )
    return group


def add_timeout_flag(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--timeout",
        type=bounded(float, 0.1, _LONGEST_TIMEOUT),
        default=600.0,
        metavar="SECONDS",
        help="longest wait for another rank (default: 600)",
    )


def add_model_flags(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    """The model, and how it is trained. Returns the group of the latter."""
    model = parser.add_argument_group(
        "model", "The defaults suit every power-of-two layout of up to 8 ranks."
    )
    for flag, default, meaning in (
        ("--layers", 8, "transformer layers"),
        ("--hidden", 64, "hidden size"),
        ("--heads", 8, "attention heads"),
        ("--seq-len", 64, "bytes in a sample"),
        ("--batch", 16, "samples in a step, over all ranks"),
    ):
        model.add_argument(
            flag, type=size, default=default, metavar="N", help=f"{meaning} (default: {default})"
        )
    model.add_argument(
        "--window",
        type=size,
        metavar="N",
        help="positions that a token attends to, its own included (default: all earlier ones)",
    )
    model.add_argument(
        "--micro-batch",
        type=size,
        metavar="N",
        help="samples in a microbatch (default: what suits --pp)",
    )

    _add_expert_flags(parser)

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
        "--cp-comm",
        choices=CP_COMM_TYPES,
        default="all_gather",
        help="how the --cp ranks share keys and values (default: all_gather)",
    )
    training.add_argument(
        "--fsdp", action="store_true", help="shard with FSDP2 instead of replicating with DDP"
    )
    add_timeout_flag(training)
    return training


def _add_expert_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("experts")
    group.add_argument(
        "--experts", type=size, metavar="N", help="make every MLP a mixture of this many"
    )
    group.add_argument(
        "--top-k", type=size, metavar="N", help="experts of each token (default: 2, or all)"
    )
    group.add_argument(
        "--balance",
        choices=("aux", "bias", "none"),
        help="by a small auxiliary loss, or by a bias on the choice (default: aux)",
    )
    group.add_argument(
        "--ep", type=size, metavar="N", help="ranks that share out the experts (default: 1)"
    )
    group.add_argument(
        "--etp", type=size, metavar="N", help="tensor-parallel ranks of an expert (default: --tp)"
    )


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


def layout_of(flags: argparse.Namespace, world_size: int | None) -> Layout:
    """The layout that the flags ask for, on `world_size` ranks or on as many as it needs."""
    ep = getattr(flags, "ep", None) or 1  # not every command has these two
    etp = getattr(flags, "etp", None) or flags.tp
    replica = flags.tp * flags.cp
    fewest_replicas = math.lcm(replica, etp * ep) // replica
    needed = replica * flags.pp * (flags.dp or fewest_replicas)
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
        ep=ep,
        etp=etp,
        vpp=flags.vpp if flags.vpp > 1 else None,
    )


def cp_levels(flags: argparse.Namespace) -> list[int] | None:
    """For "a2a+p2p": the fewest ranks above one that can share the heads, and the ring's."""
    if flags.cp_comm != "a2a+p2p":
        return None
    common = math.gcd(flags.cp, flags.heads // flags.tp)
    inner = next((ranks for ranks in range(2, common + 1) if common % ranks == 0), 1)
    return [inner, flags.cp // inner]
