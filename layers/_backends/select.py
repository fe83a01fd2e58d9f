"""Choosing a back end for a device. A vendor is imported only once it is named, or a GPU needs it."""

import functools
import importlib.machinery
import importlib.util
import warnings
from dataclasses import dataclass

import torch

from parallel_state._errors import ArgumentError
from parallel_state._text import one_of

from . import vendor
from .interface import Backend
from .native import TorchBackend

# The releases that the tests run. They do not differ in anything that we call.
TE_RELEASES = ("2.20", "2.21")


@dataclass(frozen=True)
class Choice:
    """The kernels that serve a device, and why."""

    backend: Backend
    reason: str


_TORCH = TorchBackend()
_NAMED_TORCH = Choice(_TORCH, "backend='torch' was asked for")
_NOT_A_GPU = Choice(_TORCH, "Transformer Engine and Apex serve CUDA devices only")
_NO_VALUES = Choice(_TORCH, "meta tensors have no values to compute")
_COMPILING = Choice(_TORCH, "torch.compile cannot trace the vendors' kernels")


def check_name(requested: str) -> str:
    """`requested`, unless it could serve on no device at all."""
    if one_of("backend", requested, ("auto", *_VENDORS, "torch")) in _VENDORS:
        _require(requested)
        if not torch.get_device_module(vendor.DEVICE_TYPE).is_available():
            raise ArgumentError(f"backend={requested!r} needs a CUDA device, and torch sees none. Pass backend='auto'.")
    return requested


def choose(requested: str, device: torch.device) -> Choice:
    """The back end for tensors on `device`."""
    if requested == "torch":
        return _NAMED_TORCH
    if device.type == "meta":
        return _NO_VALUES
    if device.type != vendor.DEVICE_TYPE:
        if requested == "auto":
            return _NOT_A_GPU
        raise ArgumentError(
            f"backend={requested!r} serves CUDA devices only, but the layer is on {device}. "
            "Move it with .to(), or pass backend='auto'."
        )
    if torch.compiler.is_compiling():
        return _COMPILING if requested == "auto" else torch.compiler.disable(_require)(requested)
    return _best() if requested == "auto" else _require(requested)


def _require(name: str) -> Choice:
    found = _probe(name)
    if isinstance(found, str):
        raise ArgumentError(f"backend={name!r} cannot serve: {found}. Mend the installation, or pass backend='auto'.")
    return found


@functools.cache
def _best() -> Choice:
    """The first back end that loads. Being cached, it warns once."""
    choice, reasons = Choice(_TORCH, "torch needs neither"), []
    for name in _VENDORS:
        found = _probe(name)
        if isinstance(found, Choice):
            choice = found
            break
        reasons.append(found)
    if reasons:
        name = choice.backend.name
        warnings.warn(
            f"Layers on the GPU fall back to the {name} back end: {'; '.join(reasons)}. "
            f"Pass backend={name!r} to choose it without this warning.",
            stacklevel=3,
        )
    return Choice(choice.backend, "; ".join([*reasons, choice.reason]))


@functools.cache
def _probe(name: str) -> Choice | str:
    """A vendor's back end, or why there is none."""
    title, load = _VENDORS[name]
    try:
        return load()
    except Exception as error:  # a broken installation raises anything, from OSError to AssertionError
        return f"{title} failed to load ({type(error).__name__}: {error})"


def _load_te() -> Choice | str:
    if importlib.util.find_spec("transformer_engine") is None:
        return "Transformer Engine is not installed"
    version = importlib.import_module("transformer_engine").__version__
    if ".".join(version.split(".")[:2]) not in TE_RELEASES:
        return f"Transformer Engine {version} is not a supported release ({', '.join(TE_RELEASES)})"
    from .te import TeBackend

    return Choice(TeBackend(), f"Transformer Engine {version} is installed")


def _load_apex() -> Choice | str:
    # Looked up, not imported: the unrelated project of the same name should not get to run.
    spec = importlib.util.find_spec("apex")
    if spec is None:
        return "Apex is not installed"
    if importlib.machinery.PathFinder.find_spec("normalization", spec.submodule_search_locations or []) is None:
        return "the package named apex is not NVIDIA's (the one on PyPI is unrelated)"
    if importlib.util.find_spec("fused_layer_norm_cuda") is None:
        return "Apex was built without its CUDA extensions"
    from .apex import ApexBackend

    norms = importlib.import_module("fused_layer_norm_cuda")
    try:
        accumulation = importlib.import_module("fused_weight_gradient_mlp_cuda")
    except (ImportError, OSError) as error:
        return Choice(ApexBackend(norms, None), f"Apex has fused norms, but no fused gradient accumulation ({error})")
    return Choice(ApexBackend(norms, accumulation), "Apex has fused norms and fused gradient accumulation")


_VENDORS = {"te": ("Transformer Engine", _load_te), "apex": ("Apex", _load_apex)}
