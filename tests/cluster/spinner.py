"""`spinner.py FOLDER`: a job like `train` that reduces for ever, and starts faster.

Each rank leaves its process id in the folder, and raises once a file there tells it to.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import parallel_state as ps
from parallel_state_cli._job import launched_world_size, run_job


def spin(folder, timeout):
    def worker(job):
        job.context.barrier("spinning")
        (folder / f"pid{job.context.rank}").write_text(str(os.getpid()))
        while not (folder / f"raise{job.context.rank}").exists():
            dist.all_reduce(torch.ones(1), group=job.context.group("dp"))
            time.sleep(0.02)
        raise ZeroDivisionError("told to")

    return run_job(ps.Layout(launched_world_size()), worker, timeout)


if __name__ == "__main__":
    spin(Path(sys.argv[1]), 240)
