"""Jobs that span two hosts.

Each is a network namespace with its own name, joined to the other and to nothing else.
"""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.cli.commands import read_log
from tests.cluster.conftest import TRAIN, find_program
from tests.cluster.jobs import (
    JOB_ENVIRONMENT,
    PATIENCE,
    TEMPLATES,
    our_messages,
    started,
    wait_until,
)

pytestmark = pytest.mark.slow

ADDRESSES = {"node-a": "10.77.0.1", "node-b": "10.77.0.2"}


@pytest.fixture
def start_on(tmp_path):
    """Gives `start_on(host, *command, **variables)`."""
    ip, spaces = (
        find_program("ip", "iproute2"),
        {host: f"ps{os.getpid()}{host}" for host in ADDRESSES},
    )
    names = tmp_path / "hosts"
    names.write_text(
        "127.0.0.1 localhost\n"
        + "".join(f"{address} {host}\n" for host, address in ADDRESSES.items())
    )
    with ExitStack() as stack:
        for space in spaces.values():
            if (
                made := subprocess.run(
                    [ip, "netns", "add", space], capture_output=True, check=False
                )
            ).returncode:
                pytest.skip(
                    f"needs the right to make network namespaces: {made.stderr.decode().strip()}"
                )
            stack.callback(subprocess.run, [ip, "netns", "delete", space], check=True)
        first, second = spaces.values()
        steps = [f"-n {first} link add wire type veth peer name wire netns {second}"]
        for host, space in spaces.items():
            steps += [f"-n {space} address add {ADDRESSES[host]}/24 dev wire"]
            steps += [f"-n {space} link set {link} up" for link in ("wire", "lo")]
        for step in steps:
            subprocess.run([ip, *step.split()], check=True)

        def start(host, *command, **variables):
            become = f'hostname {host} && mount --bind {names} /etc/hosts && exec "$@"'
            inside = [
                ip,
                "netns",
                "exec",
                spaces[host],
                "unshare",
                "--uts",
                "--mount",
                "sh",
                "-c",
                become,
                "sh",
            ]
            environment = {**JOB_ENVIRONMENT, "GLOO_SOCKET_IFNAME": "wire", **variables}
            return stack.enter_context(started([*inside, *command], env=environment))

        yield start


def test_training_spans_two_hosts_and_names_a_rank_that_is_killed(start_on, tmp_path, local_log):
    log, settings = tmp_path / "log", {"HEAD": "node-a", "NODES": "2", "RANKS_PER_HOST": "1"}
    command = [
        "bash",
        TEMPLATES / "torchrun.sh",
        *TRAIN,
        log,
        "--steps",
        10**6,
        "--timeout",
        PATIENCE,
    ]
    on_a, on_b = (start_on(host, *command, **settings) for host in ADDRESSES)
    wait_until(lambda: log.exists() and log.read_text().count("\n") >= 3, on_a, on_b)

    (victim,) = Path(f"/proc/{on_b.pid}/task/{on_b.pid}/children").read_text().split()
    os.kill(int(victim), signal.SIGKILL)
    outputs = [job.communicate(timeout=PATIENCE / 2)[0] for job in (on_a, on_b)]
    (message,) = our_messages("".join(outputs))
    assert re.search(r"rank 1 on node-b died", message) and on_a.returncode and on_b.returncode
    assert read_log(log)[:3] == [{**row, "launcher": "torchrun"} for row in local_log]


def test_the_doctor_finds_the_host_that_differs(start_on):
    step = {
        "SLURM_JOB_ID": "5",
        "SLURM_STEP_ID": "0",
        "SLURM_NTASKS": "2",
        "SLURM_STEP_NODELIST": "node-a,node-b",
    }
    command = [
        sys.executable,
        "-m",
        "parallel_state_cli",
        "doctor",
        "--tp",
        2,
        "--json",
        "--strict",
    ]
    jobs = [
        start_on("node-a", *command, **step, SLURM_PROCID="0"),
        start_on("node-b", *command, **step, SLURM_PROCID="1", NCCL_IB_DISABLE="1"),
    ]
    shown, quiet = (job.communicate(timeout=PATIENCE)[0] for job in jobs)
    assert [job.returncode for job in jobs] == [1, 1] and "{" not in quiet, shown + quiet
    # Torch's warnings share the pipe.
    report = json.loads(shown[shown.index("{") :].splitlines()[0])
    findings = {finding["kind"]: finding for finding in report["findings"]}
    assert report["launch"]["master_addr"] == "node-a" and report["groups"]["tp"]["proved"]
    assert (
        findings["environment"]["message"]
        == "NCCL_IB_DISABLE is 1 on rank 1 (node-b), but unset on rank 0."
    )
    assert findings["placement"]["hosts"] == ["node-a", "node-b"]
