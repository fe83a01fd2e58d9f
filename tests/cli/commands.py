"""Running the installed command as a user does."""

import json
import os
import subprocess
import sys
from pathlib import Path

BIN = Path(sys.executable).parent
COMMAND = [sys.executable, "-m", "parallel_state_cli"]
TINY = ["--layers", "2", "--hidden", "32", "--heads", "4", "--seq-len", "16", "--batch", "8"]
ENVIRONMENT = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "COLUMNS": "200"}
ENVIRONMENT.pop("TRITON_INTERPRET", None)  # the tests set it, and a user does not
INTERPRETED = {**ENVIRONMENT, "TRITON_INTERPRET": "1"}


def run(*arguments, command=COMMAND, status=0, timeout=240, **options):
    options.setdefault("env", ENVIRONMENT)
    result = subprocess.run(
        [*map(str, command), *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
        **options,
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


def torchrun(ranks, *arguments):
    return [
        BIN / "torchrun",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
        *arguments,
    ]


def read_log(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]
