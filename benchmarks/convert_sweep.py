"""Which of transformers' families train the same model after `layers.parallelize`.

Each type's tiny model runs on new Gloo ranks, so that one's failure cannot affect the next. At
TP 2, transformers' own tensor parallelism runs too. The exit status is 1 if one of ours is
silently wrong.
"""

import argparse
import math
import multiprocessing
import pickle
import re
import signal
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist
import transformers

import parallel_state as ps

from .convert_compare import Outcome, Verdict, compare, compare_transformers
from .families import MIXTURES, WELL_KNOWN, causal_types
from .harness import on_ranks

# Imported once, by the process that the ranks are forked from.
_PRELOADED = [
    "torch._dynamo",
    "benchmarks.convert_sweep",
    "transformers.models.llama.modeling_llama",
]
_REASON_LENGTH = 240


class SweptLayout(NamedTuple):
    tp: int = 1
    cp: int = 1
    pp: int = 1
    dp: int = 1
    ep: int = 1
    etp: int | None = None
    sp: bool = False

    @classmethod
    def parse(cls, text: str) -> "SweptLayout":
        """Read a layout such as "tp2+sp+pp2"."""
        parts = text.split("+")
        sizes = {}
        for part in parts:
            if found := re.fullmatch(r"(tp|cp|pp|dp|ep|etp)([1-9]\d*)", part):
                sizes[found[1]] = int(found[2])
            elif part != "sp":
                raise argparse.ArgumentTypeError(
                    f"{part!r} in {text!r} is neither sp nor one of tp, cp, pp, dp, ep and etp "
                    "with a size. Write a layout as in tp2+sp+pp2."
                )
        return cls(**sizes, sp="sp" in parts)

    @property
    def world_size(self) -> int:
        """The fewest ranks that have this layout."""
        return self.pp * math.lcm(self.tp * self.cp * self.dp, (self.etp or self.tp) * self.ep)

    def __str__(self) -> str:
        parts = [
            "SP" if axis == "sp" else f"{axis.upper()} {size}"
            for axis, size in self._asdict().items()
            if size != self._field_defaults[axis]
        ]
        return ", ".join(parts) or "One rank"


class _RankFailed(Exception):
    """Makes the harness stop the other ranks, which may be waiting for this one."""


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(arguments)
    multiprocessing.set_forkserver_preload(_PRELOADED)
    results: dict[str, dict[str, Outcome]] = {}
    is_wrong = False
    for layout in options.layouts:
        sweep = partial(_sweep, options.types, layout.world_size, options.timeout)
        if options.only != "transformers":
            ours = results[str(layout)] = sweep(partial(_compare_on, layout))
            is_wrong |= any(outcome.verdict is Verdict.WRONG for outcome in ours.values())
        if options.only != "ours" and layout == SweptLayout(tp=2):
            results[f"{layout}, by transformers"] = sweep(compare_transformers)
    print_results(results)
    return int(is_wrong)


def print_results(results: dict[str, dict[str, Outcome]]) -> None:
    """Print two Markdown tables: each layout's counts, and each type that does not match."""
    print("| Layout | " + " | ".join(verdict.value.capitalize() for verdict in Verdict) + " |")
    print("|---" * (1 + len(Verdict)) + "|")
    for layout, outcomes in results.items():
        counts = Counter(outcome.verdict for outcome in outcomes.values())
        print(f"| {layout} | " + " | ".join(str(counts[verdict]) for verdict in Verdict) + " |")
    print("\n| Layout | Type | Outcome | Reason |\n|---|---|---|---|")
    for layout, outcomes in results.items():
        for model_type, (verdict, reason) in outcomes.items():
            if verdict is not Verdict.MATCHES:
                cell = reason[:_REASON_LENGTH].replace("|", r"\|")
                ellipsis = "..." if len(reason) > _REASON_LENGTH else ""
                print(f"| {layout} | {model_type} | {verdict.value} | {cell}{ellipsis} |")


def outcome_on_new_ranks(world_size: int, timeout: int, check: Callable[[], Outcome]) -> Outcome:
    """The worst outcome of `check` on any rank. A rank that hangs or dies makes it a failure."""
    with tempfile.TemporaryDirectory() as folder:
        with suppress(_RankFailed, BrokenProcessPool):
            on_ranks(world_size, _record, check, Path(folder), timeout)
        files = sorted(Path(folder).glob("*.outcome"))
        outcomes: list[Outcome] = [pickle.loads(file.read_bytes()) for file in files]
    if missing := world_size - len(outcomes):
        reason = f"{missing} of {world_size} ranks died, or did not finish in {timeout} s"
        others = "".join({f", after {outcome.reason}" for outcome in outcomes if outcome.reason})
        outcomes.append(Outcome(Verdict.FAILS, reason + others))
    return max(outcomes, key=lambda outcome: list(Verdict).index(outcome.verdict))


def _sweep(
    types: list[str], world_size: int, timeout: int, check: Callable[[str], Outcome]
) -> dict[str, Outcome]:
    return {name: outcome_on_new_ranks(world_size, timeout, partial(check, name)) for name in types}


def _record(check: Callable[[], Outcome], folder: Path, timeout: int) -> None:
    """Leave this rank's outcome in a file, since the ranks may be unable to communicate."""
    signal.alarm(timeout)  # ends the process, even inside a collective
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    outcome = check()
    file = folder / str(dist.get_rank())
    file.write_bytes(pickle.dumps(outcome))
    file.rename(file.with_suffix(".outcome"))  # whole or absent, should the rank be stopped now
    if outcome.verdict is Verdict.FAILS:
        raise _RankFailed


def _compare_on(layout: SweptLayout, model_type: str) -> Outcome:
    ps.initialize_model_parallel(
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        context_parallel_size=layout.cp,
        expert_model_parallel_size=layout.ep,
        expert_tensor_parallel_size=layout.etp,
    )
    return compare(model_type, layout.sp)


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks convert_sweep", description=__doc__)
    parser.add_argument(
        "--layouts",
        nargs="+",
        type=SweptLayout.parse,
        default=[SweptLayout(tp=2)],
        metavar="LAYOUT",
        help="such as tp2 (the default), tp2+sp, cp2, pp2, ep2 or cp2+pp2+ep2",
    )
    parser.add_argument(
        "--types",
        nargs="+",
        default=["all"],
        metavar="TYPE",
        help="all (the default), well-known, mixtures, or model types",
    )
    parser.add_argument("--only", choices=["ours", "transformers"], help="leave out the other")
    parser.add_argument("--timeout", type=int, default=60, help="seconds for each type (60)")
    options = parser.parse_args(arguments)

    transformers.logging.set_verbosity_error()
    every_type = causal_types()
    groups: dict[str, Sequence[str]] = {
        "all": every_type,
        "well-known": WELL_KNOWN,
        "mixtures": MIXTURES,
    }
    options.types = [name for word in options.types for name in groups.get(word, [word])]
    if unknown := [name for name in options.types if name not in every_type]:
        parser.error(
            f"{unknown[0]!r} is not a causal model type with a tp_plan; use one such as llama, "
            "or all, well-known or mixtures"
        )
    return options
