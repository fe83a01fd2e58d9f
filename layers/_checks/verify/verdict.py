"""From all ranks' findings to one answer."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping

from parallel_state import AgreementError

from .compare import Finding, Subject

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
_STATISTICAL = (
    "FP8 can match one process only statistically: {why}\n"
    "So this check shows only gross faults. One without FP8 shows the rest."
)
_WHY = {
    True: "the scales are the same, but a last bit can tip a value's rounding.",
    False: "this recipe picks its scales for each shard and microbatch.",
    None: "scales may differ between shards, and a last bit can tip a value's rounding.",
}


def fp8_note(is_managed: bool | None) -> str:
    """`is_managed` says whether an `Fp8Manager` has all scales, if that is known."""
    return _STATISTICAL.format(why=_WHY[is_managed])


def judge(
    subjects: list[Subject],
    findings: list[list[Finding]],
    tolerance: float,
    name_ranks: Callable[[list[int]], str],
    advice: Mapping[str, str] = ADVICE,
) -> str:
    """Say what matched, or raise for the first of `subjects` that did not.

    `findings` is by rank, and `advice` by the kind of subject.
    """
    order = {subject: index for index, subject in enumerate(subjects)}
    table: dict[Subject, dict[int, Finding]] = defaultdict(dict)
    for rank, theirs in enumerate(findings):
        in_order = sorted(theirs, key=lambda found: order.get(found.subject, -1))
        for finding in _credible(in_order, tolerance):
            table[finding.subject][rank] = finding
    for subject in subjects:
        if subject.kind == "initial value" and subject not in table:
            lost = Finding(subject, math.inf, remark="no rank holds it")
            table[subject] = dict.fromkeys(range(len(findings)), lost)

    compared = sorted(table, key=lambda subject: order.get(subject, -1))
    wrong = {}
    for subject in compared:
        if bad := [finding for finding in table[subject].values() if finding.error > tolerance]:
            wrong[subject] = bad
    if any(finding.is_certain for bad in wrong.values() for finding in bad):
        first = next(iter(wrong))
        place = compared.index(first)
        lines = _describe(first, table[first], tolerance, name_ranks)
        if place > 0 and first.kind != "initial value":
            lines.append(("last that matches", str(compared[place - 1])))
        lines.append(("in all", f"{len(wrong)} of {len(compared)} tensors"))
        rows = [f"  {label + ':':<19}{text}" for label, text in lines]
        raise AgreementError(
            "\n".join(["This layout does not match one process.", *rows, advice[first.kind]])
        )
    return _summary(subjects, {s: table[s] for s in compared if s not in wrong}, tolerance)


def _credible(findings: list[Finding], tolerance: float) -> list[Finding]:
    """Drop uncertain differences that a later activation disproves by matching."""
    proofs = (
        index
        for index, f in enumerate(findings)
        if f.subject.kind == "output" and f.error <= tolerance
    )
    last = max(proofs, default=-1)
    return [
        f
        for index, f in enumerate(findings)
        if f.is_certain or f.error <= tolerance or index > last
    ]


def _describe(
    subject: Subject,
    by_rank: dict[int, Finding],
    tolerance: float,
    name_ranks: Callable[[list[int]], str],
) -> list[tuple[str, str]]:
    bad = [rank for rank, finding in by_rank.items() if finding.error > tolerance]
    good = [rank for rank, finding in by_rank.items() if finding.error <= tolerance]
    worst = max(by_rank.values(), key=lambda finding: finding.error)
    where = name_ranks(bad)
    if good:
        where += f" (it is right on {name_ranks(good)})"
    how = []
    if math.isfinite(worst.error):
        how.append(f"relative error {worst.error:.2g}, tolerance {tolerance:g}")
    if worst.remark:
        how.append(worst.remark)
    return [
        ("first difference", str(subject)),
        ("where", where),
        ("how", "; ".join(how) or "other integers, a NaN, or a value where 0 belongs"),
    ]


def _summary(
    subjects: list[Subject], table: dict[Subject, dict[int, Finding]], tolerance: float
) -> str:
    counts = Counter(subject.kind for subject in table)
    worst = max(
        (finding for by_rank in table.values() for finding in by_rank.values()),
        key=lambda found: found.error,
    )
    skipped = sum(
        subject.kind in ("input", "output") and subject not in table for subject in subjects
    )
    activations = counts["input"] + counts["output"]
    modules = f"{activations} inputs and outputs of modules, " if activations else ""
    loss = "the loss, " if counts["loss"] else ""
    updates = f", {counts['update']} updates" if counts["update"] else ""
    place = f" in {worst.subject}" if worst.error else ""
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
    return "\n".join(lines)
