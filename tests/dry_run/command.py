"""Running `parallel-state dry-run` as a user does."""

import json
import subprocess

import pytest

from tests.cli.commands import COMMAND, ENVIRONMENT, run

on_the_null_gpu = pytest.mark.gpu(only="null")
# The tests' own process has the stub, and the command must not depend on that.
USERS = {name: value for name, value in ENVIRONMENT.items() if not name.startswith("LD_")}
HAS_NAMESPACES = (
    subprocess.run("unshare -Urmn true", shell=True, capture_output=True, check=False).returncode
    == 0
)
needs_namespaces = pytest.mark.skipif(not HAS_NAMESPACES, reason="needs user namespaces")
GIB = 2**30
# The first five lines of a plain script.
PRELUDE = """import os, sys, time, torch, torch.distributed as dist
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
def ones(count=4, dtype=torch.float32): return torch.ones(count, dtype=dtype, device="cuda")
"""


def dry_run(folder, *arguments, script=None, status=0, allow_writes=not HAS_NAMESPACES, env=USERS):
    """Gives what it has printed, and its report."""
    if script is not None:
        (folder / "train.py").write_text(script)
        arguments = *arguments, "train.py"
    flags = ["dry-run", "--json", "report.json", *["--allow-writes"] * allow_writes]
    result = run(
        *flags, *arguments, command=COMMAND, cwd=folder, status=status, env=env, timeout=600
    )
    return result.stdout, json.loads((folder / "report.json").read_text())
