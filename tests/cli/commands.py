"""Running the installed command, and other programs, as a user does.

Importing torch takes longer than most of them, so they are forked from the ranks' server wherever
a new interpreter is not the point of the test. A fork has Triton in the mode that the tests set.
"""

import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import torch

from tests import pickling, ranks

BIN = Path(sys.executable).parent
COMMAND = [sys.executable, "-m", "parallel_state_cli"]
TINY = ["--layers", "2", "--hidden", "32", "--heads", "4", "--seq-len", "16", "--batch", "8"]
ENVIRONMENT = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "COLUMNS": "200"}
ENVIRONMENT.pop("TRITON_INTERPRET", None)  # the tests set it, and a user does not
INTERPRETED = {**ENVIRONMENT, "TRITON_INTERPRET": "1"}
_STANDALONE = ["--standalone", "--local-addr=127.0.0.1"]


def run(*arguments, command=None, status=0, timeout=240, env=ENVIRONMENT, **options):
    """Our command in a fork, or `command` in a new process. It must exit with `status`."""
    if command is None:
        result = forked("-m", "parallel_state_cli", *arguments, timeout=timeout, env=env, **options)
    else:
        words = list(map(str, [*command, *arguments]))
        options |= {"capture_output": True, "text": True, "timeout": timeout, "env": env}
        result = subprocess.run(words, check=False, **options)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def status_of(*arguments):
    """The exit status of our command in this process, also if argparse refuses the arguments."""
    # A GPU image imports this file, and lacks the command.
    from parallel_state_cli._main import main

    try:
        return main(list(arguments))
    except SystemExit as refusal:
        return refusal.code


def run_script(script, *arguments, world_size=1, **options):
    """What it prints, alone or under torchrun, whose ranks are forks too."""
    words = [script, *arguments]
    if world_size > 1:
        launcher = ["-m", "torch.distributed.run", *_STANDALONE, f"--nproc-per-node={world_size}"]
        words = [*launcher, "--start-method=fork", "--run-path", *words]
        # Forks share the sockets of torchrun's store, which then now and then ignores a new client.
        env = options.get("env", ENVIRONMENT)
        options["env"] = {**env, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    result = forked(*words, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def forked(*arguments, timeout=240, env=ENVIRONMENT, cwd=".", prepare=None):
    """`subprocess.run` for Python with these arguments. Its process first calls `prepare`."""
    arguments = list(map(str, arguments))
    with tempfile.TemporaryDirectory() as name:
        outputs = [Path(name, stream) for stream in ("stdout", "stderr")]
        job = arguments, env, cwd, outputs, pickling.dumps(prepare)
        process = ranks._SERVER.Process(target=_python_main, args=job)
        process.start()
        try:
            process.join(timeout)
            status = process.exitcode
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()
        stdout, stderr = (path.read_text() for path in outputs)
    assert status is not None, f"It was still running after {timeout} s:\n{stdout}{stderr}"
    return subprocess.CompletedProcess(arguments, status, stdout, stderr)


def _python_main(arguments, env, cwd, outputs, prepare):
    os.setsid()
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    torch.set_num_threads(1)
    # Else a fork rebuilds torch's thread pool at its first use, and aborts if two threads race to.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
    if prepare := pickling.loads(prepare):
        prepare()
    is_module = arguments[0] == "-m"
    sys.argv = arguments[is_module:]
    sys.path.insert(0, os.getcwd())
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")


def torchrun(world_size, *arguments):
    """The `command` for ranks that are new interpreters."""
    return [BIN / "torchrun", *_STANDALONE, f"--nproc-per-node={world_size}", *arguments]


def read_log(path, *, with_meter=False):
    """By default it leaves out the meter's times, which differ from run to run."""
    rows = map(json.loads, Path(path).read_text().splitlines())
    return [{key: row[key] for key in row if with_meter or key != "meter"} for row in rows]
