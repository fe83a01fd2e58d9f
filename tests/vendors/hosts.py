"""Processes that have imported one vendor, from which each test's ranks are forked."""

import collections
import contextlib
import functools
import importlib.util
import inspect
import multiprocessing
import tempfile
import traceback
from pathlib import Path

import pytest
import torch

from tests import pickling, ranks

from .harness import apex, device, te_loader

RELEASES = (Path(__file__).parent / "te-releases.txt").read_text().split()
WHEELS = Path(__file__).parents[2] / ".cache/transformer-engine"
TE = [f"te-{release}" for release in RELEASES]
APEX = ["apex"]
TE_GPU, APEX_GPU = ["te-gpu"], ["apex-gpu"]  # whatever is installed, with its real kernels

NORM_KERNELS = {
    "te": ["layernorm_fwd", "layernorm_bwd", "rmsnorm_fwd", "rmsnorm_bwd"],
    "apex": ["forward_affine", "backward_affine", "rms_forward_affine", "rms_backward_affine"],
}
_EXTENSIONS = {
    "te": ["transformer_engine_torch"],
    "apex": ["fused_layer_norm_cuda", "fused_weight_gradient_mlp_cuda"],
}


def on(hosts, world_size=1, gpus=None):
    """Run a test on every rank, once per host.

    Its first parameter is a `Rank`; the others are pytest's.
    """

    def decorate(test):
        @functools.wraps(test)
        def wrapper(host, **arguments):
            host.run(world_size, test, **arguments)

        signature = inspect.signature(test)
        first, *others = signature.parameters.values()
        wrapper.__signature__ = signature.replace(parameters=[first.replace(name="host"), *others])
        gpu = pytest.mark.gpu(count=gpus or world_size, only="real")
        cases = [pytest.param(name, marks=[gpu] if name.endswith("gpu") else []) for name in hosts]
        return pytest.mark.parametrize("host", cases, indirect=True)(wrapper)

    return decorate


class Rank:
    """What a test needs to know of the process that it runs in."""

    def __init__(self, index, host):
        self.index, self.backend = index, host.partition("-")[0]
        self.device = torch.device("cuda", index) if host.endswith("gpu") else torch.device("cpu")
        self.calls = collections.Counter()  # of the vendor's kernels, by name
        if self.backend == "te":
            self.te = importlib.import_module("transformer_engine.pytorch")
            self.recipes = importlib.import_module("transformer_engine.common.recipe")
        for module in map(importlib.import_module, _EXTENSIONS[self.backend]):
            for name, function in list(vars(module).items()):
                if inspect.isroutine(function) and not name.startswith("_"):
                    setattr(module, name, functools.partial(self._count, name, function))

    def as_current_device(self):
        """For the vendors' own modules, which expect it."""
        return torch.cuda.device(self.device)

    def _count(self, name, function, /, *args, **kwargs):
        self.calls[name] += 1
        return function(*args, **kwargs)


class CpuHost:
    def __init__(self, name):
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = ranks._SERVER.Process(target=_serve, args=(name, theirs))
        self._process.start()
        theirs.close()

    def run(self, world_size, test, **arguments):
        self._pipe.send_bytes(pickling.dumps((world_size, functools.partial(test, **arguments))))
        if failure := self._pipe.recv():
            pytest.fail(
                failure.replace("<dynamic-code>", inspect.getsourcefile(test)), pytrace=False
            )

    def close(self):
        with contextlib.suppress(OSError):
            self._pipe.send_bytes(b"")
        self._process.join()


class GpuHost:
    def __init__(self, name):
        self._name = name

    def run(self, world_size, test, **arguments):
        function = functools.partial(test, **arguments)
        ranks.run_ranks(world_size, _as_rank, self._name, function, backend="nccl", timeout=600)

    def close(self):
        pass


def start(name):
    """The host of that name. It skips the test if the vendor is missing."""
    vendor, _, release = name.partition("-")
    if release == "gpu":
        for module in ["transformer_engine"] if vendor == "te" else _EXTENSIONS[vendor]:
            if importlib.util.find_spec(module) is None:
                pytest.skip(f"needs {module} to be installed")
        return GpuHost(name)
    if vendor == "te" and not (WHEELS / release).is_dir():
        pytest.skip(f"needs the Transformer Engine {release} wheel, which `./run test` fetches")
    return CpuHost(name)


def _as_rank(index, host, function):
    torch.manual_seed(0)
    device.hide_triton()
    function(Rank(index, host))


def _serve(name, pipe):
    torch.set_num_threads(1)  # a thread pool would not survive the forks
    ranks._SERVER = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(EOFError):
        device.install()
        if name == "apex":
            apex.install(Path(folder))
        else:
            te_loader.install(WHEELS / name.removeprefix("te-"))
        while job := pipe.recv_bytes():
            try:
                world_size, function = pickling.loads(job)
                ranks.run_ranks(world_size, _as_rank, name, function, timeout=300)
                pipe.send(None)
            except pytest.fail.Exception as failure:
                pipe.send(str(failure))
            except Exception:
                pipe.send(traceback.format_exc())
