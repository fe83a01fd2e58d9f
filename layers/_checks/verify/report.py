"""The report of `verify`: the first difference among all ranks' deviations, or what matched."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence

from parallel_state import AgreementError

from .compare import Deviation, Quantity, quantities_of
from .step_record import StepRecord

ADVICE = {
    "initial value": (
        "Give each layer its path as name=, and declare() parameters of your own with their "
        "shard, a global_name and an init."
    ),
    "input": (
        "Look at what runs just before it: dropout and its rng.batch, a collective, or how the "
        "batch is split."
    ),
    "output": (
        "Look at that module's forward pass: a missing collective, a wrong group, or dropout "
        "outside rng.batch."
    ),
    "loss": (
        "Return the loss of the whole batch from run(), summed over DP x CP, and check its own "
        "collectives."
    ),
    "gradient": (
        "Look at how that gradient is summed over ranks, and at the backward pass just before it."
    ),
    "update": (
        "Look at the optimiser: one that is not element-wise needs WholeTensorOptimizer, and all "
        "ranks need the same parameters and settings in it."
    ),
}
# By whether an `Fp8Manager` has all the scales, or None if that is not known.
_WHY_FP8_DIFFERS = {
    True: "the scales are the same, but a last bit can tip a value's rounding.",
    False: "this recipe picks its scales for each shard and microbatch.",
    None: "scales may differ between shards, and a last bit can tip a value's rounding.",
}


def notes_on_rounding(in_fp8: bool, is_managed: bool | None, flipped_tokens: int) -> list[str]:
    """The lines with which a report ends, on FP8 and on tokens that were routed otherwise."""
    notes = []
    if in_fp8:
        notes += [
            f"FP8 can match one process only statistically: {_WHY_FP8_DIFFERS[is_managed]}",
            "So this check shows only gross faults. One without FP8 shows the rest.",
        ]
    if flipped_tokens:
        notes.append(
            f"Rounding flipped the routing of {counted(flipped_tokens, 'token')}, between nearly "
            "equal scores. That is no fault, and the check went on with one process's choice."
        )
    return notes


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def require_match(
    references: Sequence[StepRecord],
    deviations: list[list[Deviation]],
    tolerance: float,
    name_ranks: Callable[[list[int]], str],
    notes: list[str],
    advice: Mapping[str, str] = ADVICE,
) -> list[str]:
    """Raise for the first quantity that differs from one process's, or return a summary's lines.

    `deviations` is by rank, and `advice` by the kind of quantity. The error ends with `notes`.
    """
    quantities = quantities_of(references)
    order = {quantity: index for index, quantity in enumerate(quantities)}
    table: dict[Quantity, dict[int, Deviation]] = defaultdict(dict)
    for rank, theirs in enumerate(deviations):
        in_order = sorted(theirs, key=lambda found: order.get(found.quantity, -1))
        for deviation in _without_disproved(in_order, tolerance):
            table[deviation.quantity][rank] = deviation
    for quantity in quantities:
        if quantity.kind == "initial value" and quantity not in table:
            lost = Deviation(quantity, math.inf, remark="no rank holds it")
            table[quantity] = dict.fromkeys(range(len(deviations)), lost)

    compared = sorted(table, key=lambda quantity: order.get(quantity, -1))
    failures = [one for key in compared for one in table[key].values() if one.error > tolerance]
    wrong = dict.fromkeys(failure.quantity for failure in failures)
    if any(failure.is_certain for failure in failures):
        first = next(iter(wrong))
        place = compared.index(first)
        lines = _describe_difference(first, table[first], tolerance, name_ranks)
        if place > 0 and first.kind != "initial value":
            lines.append(("last that matches", str(compared[place - 1])))
        lines.append(("in all", f"{len(wrong)} of {len(compared)} tensors"))
        rows = [f"  {label + ':':<19}{text}" for label, text in lines]
        heading = "This layout does not match one process."
        raise AgreementError("\n".join([heading, *rows, advice[first.kind], *notes]))
    return _summary(quantities, {q: table[q] for q in compared if q not in wrong}, tolerance)


def _without_disproved(deviations: list[Deviation], tolerance: float) -> list[Deviation]:
    """Drop uncertain differences that a later activation of their step disproves by matching."""
    kept = []
    matching_scopes: dict[int, set[str]] = defaultdict(set)
    for one in reversed(deviations):
        kind, name, _, step = one.quantity
        if kind == "output" and one.error <= tolerance:
            matching_scopes[step].add(f"{one.scope}." if one.scope else "")
        is_disproved = f"{name}.".startswith(tuple(matching_scopes[step]))
        if one.is_certain or one.error <= tolerance or not is_disproved:
            kept.append(one)
    return kept[::-1]


def _describe_difference(
    quantity: Quantity,
    by_rank: dict[int, Deviation],
    tolerance: float,
    name_ranks: Callable[[list[int]], str],
) -> list[tuple[str, str]]:
    """The labelled rows that say which quantity differs, on which ranks, and by how much."""
    bad = [rank for rank, deviation in by_rank.items() if deviation.error > tolerance]
    good = [rank for rank, deviation in by_rank.items() if deviation.error <= tolerance]
    worst = max(by_rank.values(), key=lambda deviation: deviation.error)
    where = name_ranks(bad)
    if good:
        where += f" (it is right on {name_ranks(good)})"
    how = []
    if math.isfinite(worst.error):
        how.append(f"relative error {worst.error:.2g}, tolerance {tolerance:g}")
    if worst.remark:
        how.append(worst.remark)
    return [
        ("first difference", str(quantity)),
        ("where", where),
        ("how", "; ".join(how) or "other integers, a NaN, or a value where 0 belongs"),
    ]


def _summary(
    quantities: list[Quantity], table: dict[Quantity, dict[int, Deviation]], tolerance: float
) -> list[str]:
    counts = Counter(quantity.kind for quantity in table)
    worst = max(
        (deviation for by_rank in table.values() for deviation in by_rank.values()),
        key=lambda found: found.error,
    )
    skipped = sum(
        quantity.kind in ("input", "output") and quantity not in table for quantity in quantities
    )
    activations = counts["input"] + counts["output"]
    modules = f"{activations} inputs and outputs of modules, " if activations else ""
    loss = "the loss, " if counts["loss"] else ""
    updates = f", {counts['update']} updates" if counts["update"] else ""
    place = f" in {worst.quantity}" if worst.error else ""
    lines = [
        "This layout matches one process.",
        f"  compared:      {counts['initial value']} initial values, {modules}"
        f"{loss}{counts['gradient']} gradients{updates}",
        f"  largest error: {worst.error:.2g}{place} (tolerance {tolerance:g})",
    ]
    if skipped:
        lines.append(
            f"  not compared:  {skipped} of the inputs and outputs, whose place in the whole is "
            "not known"
        )
    return lines
