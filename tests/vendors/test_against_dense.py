"""The layer tests of the torch back end, on the vendors' back ends."""

import pytest
import torch
import torch.distributed as dist

import parallel_state as ps
from tests.layer_tests.cases import check_all

from .compare import allow_tf32
from .hosts import APEX, APEX_GPU, NORM_KERNELS, TE, TE_GPU, on


def check(rank, dtype):
    ps.initialize_model_parallel(dist.get_world_size())
    on_cpu = rank.device.type == "cpu"
    if on_cpu:
        allow_tf32()
    check_all(rank.backend, dtype, rank.device)
    expected = set(NORM_KERNELS[rank.backend])
    if rank.backend == "te":
        expected |= {"gelu", "silu", "geglu", "swiglu", "dgelu", "dsilu", "dgeglu", "dswiglu"}
    if rank.backend == "te" and (on_cpu or dtype == torch.bfloat16):
        expected.add("generic_gemm")
    # A GPU may take FlashAttention instead.
    if rank.backend == "te" and on_cpu and dtype == torch.bfloat16:
        expected |= {"fused_attn_fwd", "fused_attn_bwd"}
    assert expected <= rank.calls.keys()


@pytest.mark.slow
@pytest.mark.parametrize("tp", [1, 2, 3, 4])
@pytest.mark.parametrize("host", TE + APEX, indirect=True)
def test_every_layer_and_mode_matches_in_float32(host, tp):
    host.run(tp, check, dtype=torch.float32)


@pytest.mark.slow
@on(TE + APEX + TE_GPU + APEX_GPU, world_size=2)
def test_every_layer_and_mode_matches_in_bfloat16(rank):
    check(rank, torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@on(TE_GPU + APEX_GPU)
def test_every_layer_matches_on_one_gpu(rank, dtype):
    check(rank, dtype)
