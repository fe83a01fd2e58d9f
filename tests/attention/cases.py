"""Every kind of mask as a dense matrix, and attention under it as the textbook has it."""

from dataclasses import dataclass, field
from itertools import pairwise

import torch

import layers
import parallel_state as ps
from parallel_state._groups import Coordinates
from parallel_state.rng._internal import MaskSource
from tests.layer_tests.cases import assert_near, draw

CP_COMM_TYPES = ("all_gather", "p2p", "a2a", "a2a+p2p")
HEADS = 12
SINKS = 2 * draw(HEADS, seed=5)
TOLERANCE = {torch.float64: 1e-11, torch.float32: 2e-5, torch.bfloat16: 1e-2}


@dataclass
class Case:
    allowed: torch.Tensor  # [batch or 1, heads or 1, queries, keys]
    arguments: dict = field(default_factory=dict)  # of the call
    cuts: tuple = (None, None)  # TE's, of the queries and the keys
    batch: int = 2

    @property
    def is_packed(self):
        return self.arguments.get("qkv_format") == "thd"


def band(queries, keys, left=-1, right=-1, from_the_end=False):
    distance = torch.arange(keys) - torch.arange(queries)[:, None]
    distance = distance - (keys - queries if from_the_end else 0)
    return ((distance >= -left) | (left < 0)) & ((distance <= right) | (right < 0))


def documents(shape, query_spans, key_spans, *window, **options):
    """Each span is a start and a length."""
    allowed = torch.zeros(shape, dtype=torch.bool)
    for (row, height), (column, width) in zip(query_spans, key_spans, strict=True):
        allowed[row : row + height, column : column + width] = band(
            height, width, *window, **options
        )
    return allowed


def spans_of(bounds, padded=None):
    return [
        (start, b - a) for start, (a, b) in zip(padded or bounds, pairwise(bounds), strict=False)
    ]


def all_cases(unit=1):
    """By name. Every length is a multiple of `24 * unit`, which suits CP 1 to 4."""
    cases = windows(48 * unit, 72 * unit) | masks(48 * unit, 72 * unit) | packed(24 * unit)
    for case in cases.values():
        case.allowed = case.allowed[(None,) * (4 - case.allowed.dim())]
    return cases


def windows(n, m):
    cases = {
        "causal": Case(band(n, n, right=0)),
        "full": Case(band(n, n), {"attn_mask_type": "no_mask"}),
        "cross": Case(band(n, m), {"attn_mask_type": "no_mask"}),
    }
    for left in (0, 2, 8, n * 2 // 3):
        cases[f"window {left}"] = Case(band(n, n, left, 0), {"window_size": (left, 0)})
    cases["two-sided window"] = Case(
        band(n, n, 3, n // 2), {"attn_mask_type": "no_mask", "window_size": (3, n // 2)}
    )
    for queries, keys in ((n, m), (m, n)):
        shape = f"{queries} x {keys}"
        cases[f"causal {shape}"] = Case(band(queries, keys, right=0))
        cases[f"bottom right {shape}"] = Case(
            band(queries, keys, right=0, from_the_end=True),
            {"attn_mask_type": "causal_bottom_right"},
        )
        for from_the_end in (False, True):
            cases[f"window {shape} {from_the_end}"] = Case(
                band(queries, keys, 5, 7, from_the_end),
                {
                    "attn_mask_type": "no_mask",
                    "window_size": (5, 7),
                    "bottom_right_diagonal": from_the_end,
                },
            )
    return cases


def masks(n, m):
    def past(length, *ends):
        return (torch.arange(length) >= torch.tensor(ends)[:, None])[:, None, None]

    def padded(mask, mask_type, allowed, **arguments):
        arguments |= {"attention_mask": mask, "attn_mask_type": mask_type}
        return Case(allowed, arguments, batch=3)

    right = past(n, n, n // 3 + 1, 0)
    left = right.flip(-1)
    holes = draw(3, 1, 1, n) > 0.5
    of_keys = past(m, 5, m - 1, m)
    causal = band(n, n, right=0)
    by_sample = [
        documents((n, m), [(0, height)], [(0, width)], -1, 0, from_the_end=True)
        for height, width in ((n, 5), (n // 3 + 1, m - 1), (0, m))
    ]
    lengths = torch.tensor([0, n, n + n // 3 + 1, n + n // 3 + 1])
    arbitrary = draw(1, HEADS, n, n) > -1.5
    return {
        "padding": padded(right, "padding", ~right & ~right.mT),
        "padding by lengths": padded(None, "padding", ~right & ~right.mT, cu_seqlens_q=lengths),
        "lengths and a mask": padded(
            left, "causal", causal & ~left & ~right & ~right.mT, cu_seqlens_q=lengths
        ),
        "lengths of queries alone": padded(
            None, "padding", ~right.mT & band(n, m), cu_seqlens_q=lengths
        ),
        "one mask of keys": padded((right, of_keys[:1]), "padding", ~right.mT & ~of_keys[:1]),
        "left padding": padded(left, "padding_causal", causal & ~left & ~left.mT),
        "hidden keys": padded(left, "causal", causal & ~left),
        "one mask for all": padded(right[1:2], "no_mask", ~right[1:2] & band(n, n)),
        "holes in a window": padded(holes, "causal", band(n, n, 9, 0) & ~holes, window_size=(9, 0)),
        "padded cross": padded((right, of_keys), "padding", ~right.mT & ~of_keys),
        "padded bottom right": padded(
            (right, of_keys), "padding_causal_bottom_right", torch.stack(by_sample)[:, None]
        ),
        "arbitrary": padded(arbitrary, "arbitrary", ~arbitrary),
    }


def packed(unit):
    n = 4 * unit
    m = 5 * unit
    ours = [0, 5, 5, 6, unit + 3, 3 * unit + 1]  # and a tail, which is one more
    tes = [0, unit, unit, 3 * unit]  # and a tail, which is padding
    of_keys = [0, 2 * unit, 3 * unit, 4 * unit]
    lengths = [0, 5, 5, unit + 12]
    hidden = draw(2, 1, 1, n) > 0.5

    def our_case(*window, hidden=None, **arguments):
        spans = spans_of([*ours, n])
        allowed = documents((n, n), spans, spans, *window)
        arguments |= {"cu_seqlens": torch.tensor(ours), "attention_mask": hidden}
        return Case(allowed if hidden is None else allowed & ~hidden, arguments)

    def te_case(allowed, key_cuts=tes, mask_type="padding_causal", window=None, **bounds):
        arguments = {name: torch.tensor(value, dtype=torch.int32) for name, value in bounds.items()}
        arguments |= {"qkv_format": "thd", "attn_mask_type": mask_type, "window_size": window}
        return Case(allowed, arguments, cuts=(tes, key_cuts), batch=1)

    own = spans_of(tes)
    gapped = spans_of(lengths, tes)
    cross = {"cu_seqlens_q": tes, "cu_seqlens_kv": of_keys}
    return {
        "packed": our_case(-1, 0),
        "packed window": our_case(6, 0, window_size=(6, 0)),
        "packed full": our_case(attn_mask_type="no_mask"),
        "packed and masked": our_case(-1, 0, hidden=hidden),
        "TE's cut": te_case(documents((n, n), own, own, -1, 0), cu_seqlens_q=tes),
        "TE's cut, window": te_case(
            documents((n, n), own, own, 7, 0), window=(7, 0), cu_seqlens_q=tes, cu_seqlens_kv=tes
        ),
        "TE's cut, gaps": te_case(
            documents((n, n), gapped, gapped, -1, 0), cu_seqlens_q=lengths, cu_seqlens_q_padded=tes
        ),
        "TE's cut, cross": te_case(
            documents((n, m), own, spans_of(of_keys)), of_keys, "padding", **cross
        ),
        "TE's cut, cross and causal": te_case(
            documents((n, m), own, spans_of(of_keys), -1, 0), of_keys, **cross
        ),
        "TE's cut, bottom right": te_case(
            documents((n, m), own, spans_of(of_keys), -1, 0, from_the_end=True),
            of_keys,
            "padding_causal_bottom_right",
            **cross,
        ),
    }


def dense_attention(q, k, v, allowed, scale=None, keep=1, sinks=None, softcap=None):
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = torch.einsum("qbhd,kbhd->bhqk", q, k) * (scale or q.shape[3] ** -0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~allowed, -1e300)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(len(sinks), -1, 1).expand(*scores.shape[:3], 1)], -1)
    weights = scores.softmax(-1)[..., : len(k)] * allowed * keep
    return torch.einsum("bhqk,kbhd->qbhd", weights, v).flatten(2)


def whole_dropout(name, p, shape):
    """The factor of every weight, drawn at once from each one's index in the whole batch."""
    ones = torch.ones(shape, dtype=torch.float64)
    mask = MaskSource("p", p, name, Coordinates()).draw(ones.device)
    return mask.apply(ones, [torch.arange(size) for size in shape], ones.stride(), 0)


def cp_part(x, cuts=None):
    """This rank's rows: two chunks of each piece between `cuts`."""
    ranks = ps.get_context_parallel_world_size()
    rank = ps.get_context_parallel_rank()
    pieces = [x[a:b] for a, b in pairwise([*(cuts or [0]), len(x)]) if a < b]
    chunks = [piece.chunk(2 * ranks) for piece in pieces]
    return torch.cat([each[index] for each in chunks for index in (rank, -1 - rank)])


def on_device(value, device):
    if isinstance(value, tuple):
        return tuple(on_device(part, device) for part in value)
    return value.to(device) if isinstance(value, torch.Tensor) else value


def check(
    name,
    case,
    *,
    device="cpu",
    dtype=torch.float64,
    sizes=(8, 8),
    groups=2,
    sinks=None,
    softcap=None,
    through=lambda attention: attention,
    **options,
):
    """`DotProductAttention` on this rank's rows, beside the dense result and its gradients."""
    _, _, queries, keys = case.allowed.shape
    shapes = (queries, HEADS, sizes[0]), (keys, groups, sizes[0]), (keys, groups, sizes[1])
    whole = [
        draw(length, case.batch, *rest, seed=seed).to(device).requires_grad_()
        for seed, (length, *rest) in enumerate(shapes)
    ]
    keep = torch.ones(())
    if p := options.get("attention_dropout"):
        with ps.rng.batch(step=3, first_sample=5):
            keep = whole_dropout("attention", p, (case.batch, HEADS, queries, keys))
    scale = options.get("softmax_scale")
    our_sinks = whole_sinks = None
    if sinks is not None:
        our_sinks = sinks.to(device, copy=True).requires_grad_()
        # One for each query, to learn the size of the terms, which may cancel in their sum.
        whole_sinks = sinks.to(device, torch.float64)[:, None].repeat(1, queries).requires_grad_()
    expected = dense_attention(
        *whole, case.allowed.to(device), scale, keep.to(device), whole_sinks, softcap
    )
    grad = draw(*expected.shape, seed=9).to(device)
    expected.backward(grad)
    expected = expected.detach(), *(x.grad for x in whole)

    def own(x, cuts):
        return cp_part(x[:, 0] if case.is_packed else x, cuts)

    cuts = case.cuts[0], case.cuts[0], case.cuts[1], case.cuts[1]
    inputs = [
        own(x.detach(), cut).to(dtype).requires_grad_()
        for x, cut in zip(whole, cuts[1:], strict=True)
    ]
    attention = layers.DotProductAttention(HEADS, sizes, groups, name="attention", **options)
    arguments = {key: on_device(value, device) for key, value in case.arguments.items()}
    with ps.rng.batch(step=3, first_sample=5):
        y = through(attention)(*inputs, sinks=our_sinks, softcap=softcap, **arguments)
    y.backward(own(grad, cuts[0]).to(dtype))
    found = y, *(x.grad for x in inputs)
    floor = float(own(grad, cuts[0]).norm()) / 4  # a query that sees one key has no true gradient
    for what, ours, theirs, cut in zip(("y", "q", "k", "v"), found, expected, cuts, strict=True):
        assert ours.dtype == dtype
        what = f"{name}, {options}, {dtype}: {what}"
        assert_near(ours, own(theirs, cut).cpu(), TOLERANCE[dtype], what, floor)
    if sinks is not None:
        total = our_sinks.grad.double()
        if ps.get_context_parallel_world_size() > 1:
            torch.distributed.all_reduce(total, group=ps.get_context_parallel_group())
        tolerance = max(TOLERANCE[dtype], TOLERANCE[sinks.dtype])
        terms = whole_sinks.grad.cpu()
        what = f"{name}, {options}, {dtype}: sinks"
        assert_near(total, terms.sum(1), tolerance, what, float(terms.norm()))
