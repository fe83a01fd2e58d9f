import pytest
import torch
from hypothesis import HealthCheck, settings

import parallel_state as ps

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)  # the tensors are tiny, and threads that wait for a busy core cost far more


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("gpu"):
        needed = marker.kwargs.get("count", 1)
        if torch.cuda.device_count() < needed:
            pytest.skip(f"needs {needed} CUDA device(s)")


@pytest.fixture(autouse=True)
def _fresh_process_state():
    ps.manual_seed(0)
    with ps.use(None):
        yield
