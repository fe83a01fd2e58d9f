"""A substitute for the variable-length FlashAttention of torch's CUDA build, without dropout."""

from contextlib import contextmanager
from itertools import pairwise
from unittest import mock

import torch

from parallel_state import _torch_private
from tests.attention.cases import band


def each_sequence(q, k, cu_q, cu_k, longest, scale, window_size_left, window_size_right):
    """Its rows, its columns, and its scores as [heads, queries, keys]."""
    assert cu_q.dtype == cu_k.dtype == torch.int32 and (cu_q[-1], cu_k[-1]) == (len(q), len(k))
    for rows, columns in zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True):
        rows, columns = slice(*rows), slice(*columns)
        scores = torch.einsum("qhd,khd->hqk", q[rows], k[columns]) * scale
        assert max(scores.shape[1:]) <= longest
        seen = band(*scores.shape[1:], window_size_left, window_size_right, from_the_end=True)
        yield rows, columns, scores.masked_fill(~seen, -torch.inf)


def for_each_head(q, *tensors):
    return [x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in tensors]


@contextmanager
def flash_on_a_cpu():
    """Gives the list of its forward calls."""
    calls = []

    def forward(q, k, v, cu_q, cu_k, longest, _longest, _p, _causal, _debug, **options):
        calls.append(cu_q)
        k, v = for_each_head(q, k, v)
        out, lse = torch.empty_like(q), q.new_empty(q.shape[1], len(q))
        for rows, columns, scores in each_sequence(q, k, cu_q, cu_k, longest, **options):
            out[rows] = torch.einsum("hqk,khd->qhd", scores.softmax(-1).nan_to_num(), v[columns])
            lse[:, rows] = scores.logsumexp(-1).nan_to_num(neginf=torch.inf)
        return out, lse, torch.empty(2, dtype=torch.uint64), torch.empty(0), torch.empty(0)

    def backward(grad, q, k, v, out, lse, cu_q, cu_k, longest, *_, **options):
        assert lse.shape == (q.shape[1], len(q)) and lse.is_contiguous()
        groups = k.shape[1]
        k, v = for_each_head(q, k, v)
        grad_q, grad_k, grad_v = map(torch.zeros_like, (q, k, v))
        for rows, columns, scores in each_sequence(q, k, cu_q, cu_k, longest, **options):
            weights = (scores - lse[:, rows, None]).exp()
            expected = (grad[rows] * out[rows]).sum(-1).t()[..., None]
            of_weights = torch.einsum("qhd,khd->hqk", grad[rows], v[columns])
            of_scores = weights * (of_weights - expected) * options["scale"]
            grad_q[rows] = torch.einsum("hqk,khd->qhd", of_scores, k[columns])
            grad_k[columns] = torch.einsum("hqk,qhd->khd", of_scores, q[rows])
            grad_v[columns] = torch.einsum("hqk,qhd->khd", weights, grad[rows])
        return grad_q, *(x.unflatten(1, (groups, -1)).sum(2) for x in (grad_k, grad_v))

    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", forward, "CPU")
    library.impl("_flash_attention_backward", backward, "CPU")
    with mock.patch.object(_torch_private, "has_flash_attention", return_value=True):
        yield calls
