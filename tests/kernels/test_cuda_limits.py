"""What torch refuses only on a GPU, shown without one."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

from layers._ops import GroupedProjection, Packing, Parameters, RowGroups, Visibility, project
from layers._ops.attention import visibility
from layers._ops.experts import grouped

from .common import BF16, FP16, TORCH, draw


@pytest.mark.parametrize(
    ("dtype", "major", "is_fused"), [(BF16, 7, False), (BF16, 8, True), (FP16, 7, True)], ids=str
)
def test_bfloat16_is_multiplied_into_float32_only_from_ampere_on(dtype, major, is_fused):
    with (
        FakeTensorMode(),
        mock.patch("torch.cuda.get_device_properties", return_value=SimpleNamespace(major=major)),
        mock.patch("torch.mm", wraps=torch.mm) as mm,
    ):
        x = torch.empty(4, 8, dtype=dtype, device="cuda")
        TORCH.accumulate_weight_gradient(x, x, torch.empty(8, 8, device="cuda"))
    assert any("out_dtype" in call.kwargs for call in mm.call_args_list) == is_fused


@pytest.mark.parametrize(("count", "is_grouped"), [(1023, True), (1024, False)])
def test_the_grouped_product_gets_no_more_groups_than_its_kernel_takes(count, is_grouped):
    x = draw(3, 8, dtype=BF16)
    weight = draw(count, 8, 8, dtype=BF16, seed=1)
    sizes = [0] * (count - 1) + [3]
    with (
        mock.patch.object(grouped, "capability", return_value=(9, 0)),
        mock.patch.object(F, "grouped_mm", wraps=F.grouped_mm) as grouped_mm,
    ):
        projection = GroupedProjection(TORCH, BF16, groups=RowGroups.of(sizes, x.device))
        y = project(x, [(projection, Parameters((weight,)))])
    assert grouped_mm.called == is_grouped
    torch.testing.assert_close(y, x @ weight[-1].T)


@pytest.mark.parametrize("kind", ["padded", "packed"])
def test_compiled_attention_does_not_ask_whether_a_cuda_graph_is_captured(kind, monkeypatch):
    """The compiler cannot trace that question, which is asked of CUDA devices only."""
    packing = Packing.of_documents(torch.tensor([0, 3]), 8, torch.device("cpu"))
    options = {
        "padded": {"hidden": (torch.arange(8) >= 5).view(1, 1, 1, 8)},
        "packed": {"packing": (packing, packing)},
    }
    documents = Visibility((-1, 0), bottom_right=False, **options[kind]).documents
    expected = documents(8, 8)
    monkeypatch.setattr(
        visibility, "is_capturing", lambda device: torch.cuda.is_current_stream_capturing()
    )
    assert torch.equal(torch.compile(documents, backend="eager", fullgraph=True)(8, 8), expected)
