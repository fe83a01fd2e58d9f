import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.cli.commands import TINY, read_log, run
from tests.cluster.jobs import JOB_ENVIRONMENT, free_port, started, wait_until

TRAIN = [
    "-m",
    "parallel_state_cli",
    "train",
    *TINY,
    "--tp",
    "2",
    "--steps",
    "3",
    "--dropout",
    "0.1",
    "--log-file",
]

SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={home}/munge.socket
StateSaveLocation={home}
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmctldDebug=error
SlurmdDebug=error
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
NodeName={host} NodeAddr=127.0.0.1 CPUs=8
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=all Nodes={host} Default=YES State=UP
PartitionName=urgent Nodes={host} PriorityTier=2 State=UP
"""


def find_program(name, package):
    found = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
    return found or pytest.skip(f"needs {name}, from Debian's {package}")


def open_mpi_environment():
    """For the template, with two ranks. The address spares it mpi4py, which is built on MPICH."""
    return {
        **JOB_ENVIRONMENT,
        "MPIRUN": find_program("mpirun.openmpi", "openmpi-bin"),
        "RANKS_PER_HOST": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    }


@pytest.fixture(scope="session")
def local_log(tmp_path_factory):
    """What `TRAIN` logs when it starts its own ranks."""
    path = tmp_path_factory.mktemp("local") / "log"
    run(*TRAIN[2:], path, env=JOB_ENVIRONMENT)
    return read_log(path)


@pytest.fixture(scope="module")
def slurm():
    """The environment for a private one-node Slurm on loopback."""
    munged, slurmctld, slurmd = (
        find_program(*names)
        for names in (("munged", "munge"), *(("slurmctld",) * 2, ("slurmd",) * 2))
    )
    find_program("sbatch", "slurm-client")
    with ExitStack() as stack:
        # Sockets need a short path.
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))
        (home / "key").write_bytes(os.urandom(64))
        (home / "key").chmod(0o600)
        host, ports = socket.gethostname().partition(".")[0], (free_port(), free_port())
        (home / "slurm.conf").write_text(
            SLURM_CONF.format(host=host, ports=ports, user=getpass.getuser(), home=home)
        )
        environment = {**JOB_ENVIRONMENT, "SLURM_CONF": str(home / "slurm.conf")}

        def start(*command):
            return stack.enter_context(started(command, env=environment))

        def ask(*command):
            return subprocess.run(
                command, env=environment, capture_output=True, text=True, check=False
            ).stdout.strip()

        files = {
            "socket": "munge.socket",
            "key-file": "key",
            "pid-file": "munge.pid",
            "seed-file": "seed",
        }
        munge = start(
            munged,
            "--foreground",
            "--force",
            *(f"--{flag}={home / name}" for flag, name in files.items()),
        )
        wait_until((home / "munge.socket").exists, munge)
        daemons = start(slurmctld, "-D", "-i"), start(slurmd, "-D", "-N", host)
        wait_until(lambda: ask("sinfo", "--noheader", "--format=%T") == "idle", *daemons)
        yield environment
        ask("scancel", "--me")
        wait_until(lambda: not ask("squeue", "--noheader"))
