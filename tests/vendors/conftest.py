import pytest

from . import hosts


@pytest.fixture(scope="session")
def _running_hosts():
    running = {}
    yield running
    for host in running.values():
        host.close()


@pytest.fixture
def host(request, _running_hosts):
    if request.param not in _running_hosts:
        _running_hosts[request.param] = hosts.start(request.param)
    return _running_hosts[request.param]
