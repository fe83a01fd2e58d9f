"""Choosing a device's back end. Triton, TE and Apex are imported only if named, or for a GPU."""

import functools
import importlib.machinery
import importlib.util
import warnings
from dataclasses import dataclass

import torch

from parallel_state import ArgumentError
from parallel_state._log import log_once
from parallel_state._validation import major_and_minor, one_of

from . import vendor
from .native import Backend

# The releases of Transformer Engine that are tested. They do not differ in anything that we call.
TE_RELEASES = ("2.20", "2.21")
OLDEST_TRITON = (3, 6)

NAMES = ("auto", "te", "triton", "apex", "torch")


@dataclass(frozen=True)
class Choice:
    """A back end, and the reason why it was chosen and others were not."""

    backend: Backend
    reason: str


_TORCH = Backend()
_NAMED_TORCH = Choice(_TORCH, "backend='torch' was asked for")
_NOT_A_GPU = Choice(_TORCH, "Transformer Engine, Triton and Apex serve CUDA devices only")
_NO_VALUES = Choice(_TORCH, "meta tensors have no values to compute")
_COMPILING = Choice(
    _TORCH, "torch.compile fuses torch's operations, and cannot trace the other kernels"
)
_NO_TE = "Transformer Engine is not installed"


def check_name(requested: str) -> str:
    """Return the back end's name `requested`, or raise if it could run on no device at all."""
    if one_of("backend", requested, NAMES) in _LOADERS:
        _require(requested)
        has_gpu = torch.get_device_module(vendor.DEVICE_TYPE).is_available()
        if not (has_gpu or _is_interpreted(requested)):
            raise ArgumentError(
                f"backend={requested!r} needs a CUDA device, and torch sees none. "
                f"Pass backend='auto'{_interpreter_hint(requested)}."
            )
    return requested


def choose(requested: str, device: torch.device) -> Choice:
    """The back end for tensors on `device`. Each distinct choice is logged once."""
    if torch.compiler.is_compiling():
        return _choice_for(requested, device, device.type)
    return _logged_choice(requested, device)


def _choice_for(requested: str, device: torch.device, device_type: str) -> Choice:
    if requested != "auto" and one_of("backend", requested, NAMES) == "torch":
        return _NAMED_TORCH
    if device_type == "meta":
        return _NO_VALUES
    is_gpu = device_type == vendor.DEVICE_TYPE
    if requested == "auto" and not is_gpu:
        return _NOT_A_GPU
    if requested in ("auto", "triton") and torch.compiler.is_compiling():
        return _COMPILING
    if requested == "auto":
        return _best()
    if not (is_gpu or (device_type == "cpu" and _is_interpreted(requested))):
        raise ArgumentError(
            f"backend={requested!r} serves CUDA devices only, but the layer is on {device}. "
            f"Move it with .to(), or pass backend='auto'{_interpreter_hint(requested)}."
        )
    if torch.compiler.is_compiling():
        return torch.compiler.disable(_require)(requested)
    choice = _require(requested)
    return _best() if requested == "te" else choice  # which is then TE, with our casts


@functools.cache  # every call of a layer comes here
def _logged_choice(requested: str, device: torch.device) -> Choice:
    choice = _choice_for(requested, device, device.type)
    name = choice.backend.name
    log_once(f"Layers on {device.type} devices use the {name} back end: {choice.reason}.")
    return choice


def check_triton_kernels(device: torch.device) -> dict[str, str | None]:
    """Each Triton kernel's name, with what its trials find wrong, or None. Triton must load."""
    from .triton import check_kernels

    return check_kernels(device)


def _is_interpreted(name: str) -> bool:
    """Whether the back end `name` runs on a CPU, as Triton does in its interpreter."""
    if name != "triton":
        return False
    _require(name)
    from .triton import IS_INTERPRETED

    return IS_INTERPRETED


def _interpreter_hint(name: str) -> str:
    if name != "triton":
        return ""
    return ", or start Python with TRITON_INTERPRET=1 to run the kernels slowly on a CPU"


def _require(name: str) -> Choice:
    found = _probe(name)
    if isinstance(found, str):
        raise ArgumentError(
            f"backend={name!r} cannot serve: {found}. Mend the installation, or pass "
            "backend='auto'."
        )
    return found


@functools.cache
def _best() -> Choice:
    """The default on a GPU: Triton's kernels over `_first_vendor`. Being cached, it warns once."""
    base, absent = _first_vendor()
    triton = _probe("triton")
    has_te = base.backend.name == "te"
    if isinstance(triton, str):
        choice = Choice(base.backend, "; ".join([*absent, base.reason, triton]))
        faults = [] if has_te else [*absent, triton]
    else:
        from .triton import TritonBackend

        # The name stays TE's if TE is the base, since it then does most of the work.
        backend = TritonBackend(base.backend, name="te" if has_te else "triton", strict=False)
        choice = Choice(backend, "; ".join([*absent, base.reason, triton.reason]))
        is_te_broken = not has_te and _NO_TE not in absent
        faults = [str(_probe("te"))] if is_te_broken else []
    if faults:
        name = choice.backend.name
        warnings.warn(
            f"Layers on the GPU fall back to the {name} back end: {'; '.join(faults)}. "
            f"Pass backend={name!r} to choose it without this warning.",
            stacklevel=5,  # the caller of `choose`
        )
    return choice


def _first_vendor() -> tuple[Choice, list[str]]:
    """The first of TE, Apex and torch that loads, and why each one before it did not."""
    absent: list[str] = []
    for name in ("te", "apex"):
        found = _probe(name)
        if isinstance(found, Choice):
            return found, absent
        absent.append(found)
    return Choice(_TORCH, "torch needs neither"), absent


@functools.cache
def _probe(name: str) -> Choice | str:
    """Load the back end `name`, or return the reason why it cannot be loaded."""
    title, load = _LOADERS[name]
    try:
        return load()
    # A broken installation raises anything, from OSError to AssertionError.
    except Exception as error:
        return f"{title} failed to load ({type(error).__name__}: {error})"


def _load_te() -> Choice | str:
    if importlib.util.find_spec("transformer_engine") is None:
        return _NO_TE
    version = importlib.import_module("transformer_engine").__version__
    if ".".join(version.split(".")[:2]) not in TE_RELEASES:
        return f"Transformer Engine {version} is not a supported release ({', '.join(TE_RELEASES)})"
    from .te import TeBackend

    return Choice(TeBackend(), f"Transformer Engine {version} is installed")


def _load_triton() -> Choice | str:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    version = importlib.import_module("triton").__version__
    if major_and_minor(version) < OLDEST_TRITON:
        return f"Triton {version} is older than {OLDEST_TRITON[0]}.{OLDEST_TRITON[1]}"
    from .triton import TritonBackend

    return Choice(TritonBackend(_TORCH, "triton", strict=True), f"Triton {version} is installed")


def _load_apex() -> Choice | str:
    # Apex is looked up and not imported, so that an unrelated package of that name does not run.
    spec = importlib.util.find_spec("apex")
    if spec is None:
        return "Apex is not installed"
    folders = spec.submodule_search_locations or []
    if importlib.machinery.PathFinder.find_spec("normalization", folders) is None:
        return "the package named apex is not NVIDIA's (the one on PyPI is unrelated)"
    if importlib.util.find_spec("fused_layer_norm_cuda") is None:
        return "Apex was built without its CUDA extensions"
    from .apex import ApexBackend

    norms = importlib.import_module("fused_layer_norm_cuda")
    try:
        accumulation = importlib.import_module("fused_weight_gradient_mlp_cuda")
    except (ImportError, OSError) as error:
        return Choice(
            ApexBackend(norms, None),
            f"Apex has fused norms, but no fused gradient accumulation ({error})",
        )
    return Choice(
        ApexBackend(norms, accumulation), "Apex has fused norms and fused gradient accumulation"
    )


_LOADERS = {
    "te": ("Transformer Engine", _load_te),
    "triton": ("Triton", _load_triton),
    "apex": ("Apex", _load_apex),
}
