import importlib.util
import os
import re
import signal
import sys
from pathlib import Path

import pytest
import torch

import parallel_state as ps
from tests import null_gpu

CACHE = Path(__file__).parents[1] / ".cache"

# Triton reads this as it is imported, which the first torch.compile does.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
# Compilations are kept with the checkout, and away from the caches of real jobs.
for compiler in ("TRITON", "TORCHINDUCTOR"):
    os.environ.setdefault(f"{compiler}_CACHE_DIR", str(CACHE / compiler.lower()))
# Inductor's C++ stands in for a GPU's code. Probing for vector instructions, and their headers,
# would take most of each compilation. Scalar code is also where signed overflow goes wrong.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")

if importlib.util.find_spec("hypothesis"):  # the GPU tests run without it
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")
# A script's background job ignores Ctrl-C, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
# The tensors are tiny, and threads that wait for a busy core cost far more.
torch.set_num_threads(1)
# A thread of Gloo's that is woken would otherwise take the core from the one whose lock it needs.
if hasattr(os, "SCHED_BATCH"):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` imports only files with such tests. The others need what a GPU image lacks."""
    if config.getoption("markexpr") == "gpu" and collection_path.match("test_*.py"):
        text = collection_path.read_text()
        if "on_the_null_gpu" in text:  # they run the command
            return None if null_gpu.GPU else True
        return None if re.search(r"mark\.gpu|_GPU\b|on_each_device", text) else True
    return None


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("gpu"):
        needed = marker.kwargs.get("count", 1)
        if torch.cuda.device_count() < needed:
            pytest.skip(f"needs {needed} CUDA device(s)")
        only = marker.kwargs.get("only")
        if only not in (None, "null" if null_gpu.GPU else "real"):
            pytest.skip(f"needs a {only} GPU")


@pytest.fixture(autouse=True)
def _fresh_process_state():
    ps.manual_seed(0)
    if "torch._dynamo" in sys.modules:  # earlier tests' graphs count towards its recompile limit
        torch.compiler.reset()
    with ps.use(None):
        yield
    null_gpu.fail_on_problems()


@pytest.fixture
def port():
    from tests.cluster.jobs import free_port  # which copies the environment that is set above

    return free_port()
