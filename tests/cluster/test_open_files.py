"""Rank 0 of a large job needs more sockets than the usual soft limit allows."""

import resource
import sys

import pytest

import parallel_state as ps
from tests.ranks import on_ranks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs a finite hard limit")


def limits_after(call):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(256, hard - 1), hard))
    call()
    return resource.getrlimit(resource.RLIMIT_NOFILE)


@on_ranks(1, backend=None)
def test_joining_raises_the_soft_limit(rank):
    soft, hard = limits_after(lambda: ps.init_distributed("gloo"))
    assert soft == hard


@on_ranks(2)
def test_building_groups_in_the_programs_own_world_raises_the_soft_limit(rank):
    soft, hard = limits_after(ps.initialize_model_parallel)
    assert soft == hard
