"""`DotProductAttention` under every mask, kernel and kind of context parallelism."""

from functools import partial
from itertools import product
from unittest import mock

import pytest
import torch

import layers
import parallel_state as ps
from layers._ops.attention import core, kernels
from parallel_state import _torch_private
from tests import null_gpu
from tests.attention.cases import (
    CP_COMM_TYPES,
    HEADS,
    SINKS,
    TOLERANCE,
    all_cases,
    band,
    check,
    cp_part,
    dense_attention,
    on_device,
)
from tests.layer_tests.cases import assert_near, draw, own
from tests.ranks import on_ranks, run_ranks

LEVELS = {2: [1, 2], 3: [3, 1], 4: [2, 2]}


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(kernels, "_ON_A_CPU", kernels._BlockSizes(5, 1, 19))
    monkeypatch.setattr(core, "_FEW_SCORES", 0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"groups": HEADS, "softmax_scale": 0.7},
        {"dtype": torch.bfloat16},
        {"sizes": (8, 4)},
        {"attention_dropout": 0.3},
        {"attention_dropout": 0.3, "dtype": torch.bfloat16},
        {"attention_dropout": 1.0},
    ],
    ids=str,
)
def test_one_process(small_blocks, options):
    for name, case in all_cases().items():
        check(name, case, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"sinks": SINKS},
        {"sinks": SINKS.bfloat16(), "dtype": torch.float32},
        {"sinks": SINKS.float(), "dtype": torch.bfloat16},
        {"softcap": 1.5, "softmax_scale": 0.7},
        {"softcap": 1.5, "dtype": torch.bfloat16},
        {"sinks": SINKS, "softcap": 2, "attention_dropout": 0.3},
    ],
    ids=lambda options: "-".join(options),
)
def test_sinks_and_soft_capping_in_one_process(small_blocks, options):
    for name, case in all_cases().items():
        check(name, case, **options)


def test_extreme_sinks_stay_finite_also_where_a_query_sees_no_key():
    sinks = SINKS.float()
    sinks[:4] = torch.tensor([-torch.inf, torch.finfo(torch.bfloat16).min, -200, 200])
    for softcap in (None, 1.5):
        case = all_cases()["hidden keys"]
        check("hidden keys", case, dtype=torch.float32, sinks=sinks, softcap=softcap)


@pytest.mark.slow
@on_ranks(2)
def test_sinks_and_soft_capping_compiled_and_recomputed(rank):
    def compiled(attention):
        return torch.compile(attention, backend="aot_eager", fullgraph=True)

    def recomputed(attention):
        return partial(attention, checkpoint_core_attention=True)

    ps.initialize_model_parallel(context_parallel_size=2)
    case = all_cases()["packed window"]
    for through in (compiled, recomputed, lambda attention: compiled(recomputed(attention))):
        torch.compiler.reset()
        # A second cap makes the compiler trace it as a symbol.
        for kind, softcap in (("p2p", None), ("a2a", 1.5), ("a2a", 2.5)):
            check("packed", case, cp_comm_type=kind, sinks=SINKS, softcap=softcap, through=through)


@pytest.mark.slow
@on_ranks(4)
def test_a_tensor_parallel_rank_passes_the_sinks_of_its_own_heads(rank):
    context = ps.initialize_model_parallel(2, context_parallel_size=2)
    whole = [draw(16, 2, HEADS, 8, seed=seed).requires_grad_() for seed in range(3)]
    sinks = SINKS.clone().requires_grad_()
    expected = dense_attention(*whole, band(16, 16, right=0), sinks=sinks, softcap=1.5)
    expected.square().sum().backward()
    for kind in ("all_gather", "p2p", "a2a"):
        inputs = [own(cp_part(x.detach()), 2).requires_grad_() for x in whole]
        own_sinks = own(SINKS, 0).clone().requires_grad_()
        attention = layers.DotProductAttention(HEADS, 8, cp_comm_type=kind)
        y = attention(*inputs, sinks=own_sinks, softcap=1.5)
        y.square().sum().backward()
        torch.distributed.all_reduce(own_sinks.grad, group=context.group("cp"))
        assert_near(y, own(cp_part(expected.detach()), 2), 1e-11, kind)
        assert_near(own_sinks.grad, own(sinks.grad, 0), 1e-11, kind)
        for ours, theirs in zip(inputs, whole, strict=True):
            assert_near(ours.grad, own(cp_part(theirs.grad), 2), 1e-11, kind)


@pytest.mark.slow
@pytest.mark.parametrize("cp", [2, 3, 4])
def test_context_parallelism(cp):
    def body(rank):
        ps.initialize_model_parallel(
            context_parallel_size=cp, hierarchical_context_parallel_sizes=LEVELS[cp]
        )
        for name, case in all_cases().items():
            for kind in CP_COMM_TYPES:
                check(name, case, cp_comm_type=kind)
                check(name, case, cp_comm_type=kind, attention_dropout=0.3, groups=3)
                if cp == 4:  # the only size at which "a2a+p2p" has both of its levels
                    check(name, case, cp_comm_type=kind, sinks=SINKS)
                    check(name, case, cp_comm_type=kind, sinks=SINKS, softcap=1.5)

    run_ranks(cp, body, timeout=300)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("cp", "names"),
    [(1, ["packed", "packed window", "padding", "left padding"]), (3, ["causal", "TE's cut"])],
)
def test_flash_attention_is_called_once_for_each_ranks_keys_whatever_the_documents(cp, names):
    def body(rank):
        ps.initialize_model_parallel(context_parallel_size=cp)
        options = {"device": "cuda", "dtype": torch.bfloat16, "cp_comm_type": "p2p"}
        for name, sinks in product(names, (None, SINKS)):
            with mock.patch.object(
                _torch_private, "flash_attention", wraps=_torch_private.flash_attention
            ) as kernel:
                check(name, all_cases()[name], sinks=sinks, **options)
            assert kernel.call_count == cp, name

    run_ranks(cp, body, backend="nccl")


@pytest.mark.parametrize(
    ("capability", "head_size", "expected"),
    [((8, 9), 192, True), ((8, 6), 256, False), ((12, 0), 200, False), ((9, 0), 256, True)],
)
def test_flash_attention_is_not_chosen_where_its_backward_pass_could_refuse(
    capability, head_size, expected
):
    """Torch says yes to all of these for as long as no gradient is asked for."""
    gpu = mock.Mock(major=capability[0], minor=capability[1])
    with (
        mock.patch("torch.cuda.get_device_properties", return_value=gpu),
        mock.patch("parallel_state._torch_private.attention._IS_FLASH_BUILT", True),
        mock.patch.object(torch.Tensor, "is_cuda", True),
    ):
        q = torch.zeros(4, 1, 2, head_size, dtype=torch.bfloat16)
        assert _torch_private.has_flash_attention(q, q, q) == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_overflow_in_one_document_shows_there_alone(dtype, value):
    q, k = (draw(64, 1, 1, 8, seed=seed).to(dtype) for seed in range(2))
    q[1] = value
    y = layers.DotProductAttention(1, 8)(q, k, k, cu_seqlens=torch.tensor([0, 32]))
    assert y[1].isnan().all() and y[2:].isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.bfloat16, "sizes": (64, 64)},
        {"dtype": torch.bfloat16, "sizes": (16, 8)},
        {"dtype": torch.bfloat16, "attention_dropout": 0.3},
        {"dtype": torch.float32, "softmax_scale": 0.7},
        {"dtype": torch.float64},
        pytest.param({"dtype": torch.bfloat16, "sinks": SINKS}, id="sinks in bfloat16"),
        pytest.param({"dtype": torch.float32, "sinks": SINKS}, id="sinks in float32"),
        {"dtype": torch.bfloat16, "softcap": 1.5},
    ],
    ids=str,
)
def test_one_gpu(options):
    failures = []
    for unit in (1,) if null_gpu.GPU else (1, 13):  # only real kernels have blocks to cross
        for name, case in all_cases(unit).items():
            try:
                check(name, case, device="cuda", **options)
            except (AssertionError, RuntimeError) as error:
                failures.append(f"{unit} {name}: {str(error)[:200]}")
    assert not failures, "\n".join(failures)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("cp", "kind"), [(2, "all_gather"), (2, "a2a"), (3, "p2p"), (4, "a2a+p2p")]
)
def test_context_parallelism_on_nccl(cp, kind):
    def body(rank):
        ps.initialize_model_parallel(
            context_parallel_size=cp, hierarchical_context_parallel_sizes=LEVELS[cp]
        )
        options = {"device": "cuda", "dtype": torch.bfloat16, "cp_comm_type": kind}
        for name, case in all_cases(5).items():
            check(name, case, **options)
        check("dropout", all_cases(5)["packed window"], attention_dropout=0.3, **options)
        for softcap in (None, 1.5):
            check("sinks", all_cases(5)["packed window"], sinks=SINKS, softcap=softcap, **options)

    run_ranks(cp, body, backend="nccl")


def check_fused_dropout(device, dtype, kind):
    """With each key's value a unit vector, the output shows the weights that were kept."""
    for name in ("window 8", "packed", "TE's cut, gaps", "padding"):
        case = all_cases()[name]
        length = case.allowed.shape[2]
        q, k, grad = (draw(length, case.batch, 2, length, seed=seed) for seed in range(3))
        v = torch.eye(length, dtype=torch.float64)[:, None, None].expand_as(k).clone()

        def own(x, case=case):
            return cp_part(x[:, 0] if case.is_packed else x, case.cuts[0])

        inputs = [own(x).to(device, dtype).requires_grad_() for x in (q, k, v)]
        attention = layers.DotProductAttention(2, length, None, 0.25, cp_comm_type=kind)
        y = attention(*inputs, **{key: on_device(x, device) for key, x in case.arguments.items()})
        y.backward(own(grad).flatten(-2).to(y))

        is_kept = torch.zeros(q.shape, device=device)
        rows = cp_part(torch.arange(length), case.cuts[0])
        is_kept[rows] = (y != 0).float().view(len(y), *q.shape[1:])
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(is_kept)
        is_kept = is_kept.cpu().double().permute(1, 2, 0, 3)
        assert is_kept.sum() / case.allowed.expand_as(is_kept).sum() == pytest.approx(
            0.75, abs=0.05
        )
        whole = [x.requires_grad_() for x in (q, k, v)]
        expected = dense_attention(*whole, case.allowed, keep=is_kept / 0.75)
        expected.backward(grad.flatten(2))
        assert_near(y, own(expected.detach()), TOLERANCE[dtype], name)
        for ours, theirs in zip(inputs, whole, strict=True):
            assert_near(ours.grad, own(theirs.grad), TOLERANCE[dtype], name)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_outside_a_batch_the_backward_pass_drops_what_the_forward_pass_did(device):
    dtype = torch.float64 if device == "cpu" else torch.bfloat16
    check_fused_dropout(device, dtype, None)

    def body(rank):
        ps.initialize_model_parallel(context_parallel_size=2)
        check_fused_dropout(device, dtype, "p2p")

    run_ranks(2, body, backend="gloo" if device == "cpu" else "nccl")
