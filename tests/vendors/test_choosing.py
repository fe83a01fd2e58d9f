"""Which back end a layer takes, among real and broken installations, and what it says."""

import importlib.metadata
import importlib.util
import sys
import warnings
from unittest import mock

import pytest
import torch

import layers
import parallel_state as ps
from layers._backends.select import TE_RELEASES
from tests.kernels.common import interpreted
from tests.ranks import on_ranks

from .compare import assert_same, step
from .harness import apex, device
from .hosts import APEX_GPU, RELEASES, TE, TE_GPU, WHEELS, on

in_a_new_process = on_ranks(1, backend=None)


def package(folder, name, source=""):
    (folder / name).mkdir()
    (folder / name / "__init__.py").write_text(source)
    sys.path.insert(0, str(folder))


def without_te():
    sys.modules["transformer_engine"] = None


def fallback(triton=False):
    """The back end and the reason, having checked that layers work and warn exactly once."""
    device.install(triton)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for layer in (layers.RMSNorm(4), layers.LayerNorm(4)):
            output = layer(torch.tensor([1.5, 0, 0, 0]))
    assert output.tolist() == pytest.approx([1.7320, -0.5773, -0.5773, -0.5773], abs=1e-4)
    (warning,) = (one for one in caught if "fall back" in str(one.message))
    assert "_backends" not in warning.filename  # it points at the layer that asked
    message = str(warning.message)
    assert (
        f"the {layer.backend} back end" in message
        and layer.backend_reason.split("; ")[0] in message
    )
    return layer.backend, layer.backend_reason


def test_the_supported_te_releases_are_those_that_are_tested():
    assert tuple(release.rpartition(".")[0] for release in RELEASES) == TE_RELEASES


@in_a_new_process
def test_no_vendor_is_imported_and_nothing_is_said_on_a_cpu(rank, tmp_path):
    for name in ("transformer_engine", "apex"):
        package(tmp_path, name, "raise SystemExit('imported')")
    warnings.simplefilter("error")
    for where in ("cpu", "meta"):
        layer = layers.LayerNormLinear(4, 4, device=where)
        assert layer(torch.ones(2, 4, device=where)).shape == (2, 4) and layer.backend == "torch"
    assert "CUDA devices only" in layers.LayerNorm(4).backend_reason


@in_a_new_process
def test_the_first_choice_of_a_process_can_be_compiled(rank):
    device.install()
    layer, x = layers.LayerNorm(4), torch.randn(2, 4)
    output = torch.compile(layer, backend="eager", fullgraph=True)(x)
    torch.testing.assert_close(output, torch.nn.functional.layer_norm(x, [4]))


@in_a_new_process
def test_a_gpu_without_vendors_takes_torch(rank):
    sys.modules.update(transformer_engine=None, apex=None)
    backend, reason = fallback()
    assert (
        backend == "torch"
        and "Transformer Engine is not installed; Apex is not installed" in reason
    )


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("raise OSError('libcudnn.so.9: cannot open')", "OSError: libcudnn.so.9"),
        ("assert False, 'package versions differ'", "AssertionError: package versions differ"),
        ("__version__ = '2.21.0'", "No module named 'transformer_engine.pytorch'"),
        ("__version__ = '2.2.0'", "2.2.0 is not a supported release (2.20, 2.21)"),
        ("__version__ = '2.22.0.dev0+1a2b'", "2.22.0.dev0+1a2b is not a supported release"),
    ],
)
@in_a_new_process
def test_a_te_that_cannot_serve_leads_to_apex(rank, tmp_path, source, reason):
    package(tmp_path, "transformer_engine", source)
    apex.install(tmp_path)
    backend, given = fallback()
    assert backend == "apex" and reason in given
    with pytest.raises(
        ps.ParallelStateError, match="backend='te' cannot serve.*backend='auto'"
    ) as error:
        layers.Linear(4, 4, backend="te", device="meta")
    assert reason in str(error.value)


@pytest.mark.skipif(
    importlib.util.find_spec("transformer_engine") is not None, reason="TE's binaries are installed"
)
@pytest.mark.skipif(
    not (WHEELS / RELEASES[-1]).is_dir(), reason="needs the TE wheel, which `./run test` fetches"
)
@in_a_new_process
def test_the_real_te_wheel_without_its_binaries_leads_on(rank):
    sys.modules["apex"] = None
    sys.path.insert(0, str(WHEELS / RELEASES[-1]))
    backend, reason = fallback()
    assert backend == "torch" and "Transformer Engine failed to load (RuntimeError: " in reason


@in_a_new_process
def test_pypis_apex_is_recognised_without_running_it(rank, tmp_path):
    without_te()
    package(tmp_path, "apex", "raise SystemExit('imported')")
    backend, reason = fallback()
    assert backend == "torch" and "not NVIDIA's" in reason


@pytest.mark.parametrize(
    ("extension", "expected"),
    [(None, "without its CUDA extensions"), ("raise ImportError('undefined symbol')", "symbol")],
)
@in_a_new_process
def test_a_half_built_apex_leads_to_torch(rank, tmp_path, extension, expected):
    without_te()
    apex.install(tmp_path, norms=False)
    if extension is None:
        sys.modules["fused_layer_norm_cuda"] = None
    else:
        package(tmp_path, "fused_layer_norm_cuda", extension)
    backend, reason = fallback()
    assert backend == "torch" and expected in reason


@in_a_new_process
def test_apex_serves_without_its_accumulation_extension(rank, tmp_path):
    without_te()
    apex.install(tmp_path, accumulation=False)
    sys.modules["fused_weight_gradient_mlp_cuda"] = None
    backend, reason = fallback()
    assert backend == "apex" and "no fused gradient accumulation" in reason
    layer = layers.Linear(4, 4, params_dtype=torch.bfloat16, fuse_wgrad_accumulation=True)
    layer.weight.main_grad = torch.ones(4, 4)
    layer(torch.ones(3, 4, dtype=torch.bfloat16)).sum().backward()
    assert (layer.weight.main_grad == 4).all()


@in_a_new_process
def test_a_named_vendor_needs_a_gpu_to_exist_at_construction_and_to_be_used_in_forward(
    rank, tmp_path
):
    apex.install(tmp_path)
    with (
        mock.patch("torch.cuda.is_available", return_value=False),
        pytest.raises(ps.ParallelStateError, match="sees none"),
    ):
        layers.LayerNorm(4, backend="apex")
    with mock.patch("torch.cuda.is_available", return_value=True):
        layer = layers.LayerNorm(4, backend="apex")
    with pytest.raises(ps.ParallelStateError, match=r"the layer is on cpu\. Move it"):
        layer(torch.ones(4))
    device.install()
    assert layer.backend == "apex" and not layer(torch.ones(4)).any()


@interpreted
@in_a_new_process
def test_triton_serves_a_gpu_without_te_and_says_nothing(rank):
    sys.modules.update(transformer_engine=None, apex=None)
    device.install(triton=True)
    warnings.simplefilter("error")
    layer = layers.RMSNorm(4)
    assert (
        layer.backend == "triton" and "Transformer Engine is not installed" in layer.backend_reason
    )
    assert layer(torch.full((4,), 3.0)).tolist() == pytest.approx([1] * 4)


@interpreted
@in_a_new_process
def test_a_broken_te_leads_to_triton_with_a_warning(rank, tmp_path):
    package(tmp_path, "transformer_engine", "raise OSError('libcudnn.so.9: cannot open')")
    assert fallback(triton=True)[0] == "triton"


@pytest.mark.parametrize(
    ("version", "reason"), [(None, "Triton is not installed"), ("3.5.1", "3.5.1 is older than 3.6")]
)
@in_a_new_process
def test_triton_is_optional(rank, version, reason):
    sys.modules.update(transformer_engine=None, apex=None)
    if version is None:
        sys.modules["triton"] = None
    else:
        importlib.import_module("triton").__version__ = version
    backend, given = fallback(triton=True)
    assert backend == "torch" and reason in given
    with pytest.raises(ps.ArgumentError, match=f"backend='triton' cannot serve.*{reason}"):
        layers.LayerNorm(4, backend="triton")


def test_an_unknown_name_is_refused():
    with pytest.raises(ps.ParallelStateError, match="backend='cudnn'.*te.*triton.*apex.*torch"):
        layers.LayerNorm(4, backend="cudnn")


@on(TE)
def test_te_comes_before_apex_and_without_a_warning(rank, tmp_path):
    apex.install(tmp_path)
    warnings.simplefilter("error")
    layer = layers.LayerNorm(4, device="meta")
    assert layer.backend == "torch"
    layer.to_empty(device="cpu").reset_parameters()
    assert (
        layer.backend == "te"
        and importlib.metadata.version("transformer_engine") in layer.backend_reason
    )
    assert layers.LayerNorm(4, backend="apex").backend == "apex"


@on(TE_GPU + APEX_GPU)
def test_a_model_keeps_working_as_it_moves_between_devices(rank):
    layer, x = layers.LayerNormMLP(32, 64), torch.randn(16, 32)
    expected = {name: value.clone() for name, value in step(layer, x).items()}
    for where, backends in ((rank.device, ("te", "apex")), ("cpu", ("torch",))):
        assert layer.to(where).backend in backends
        assert_same(
            {name: value.cpu() for name, value in step(layer, x.to(where)).items()}, expected, 1e-4
        )
