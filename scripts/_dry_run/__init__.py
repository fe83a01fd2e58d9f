"""Running a GPU job with no GPU, over a stub of CUDA and NCCL.

The run:
    launch.py       the options, and starting `job` with the stub preloaded
    job.py          makes the runs, each under a `supervisor` that forks its ranks
    choice.py       which ranks stand for a large job
    matcher.py      pairs up the ranks' operations, which each `client` sends as `messages`
    order.py        finds ranks that enter their groups in different orders
    rank.py         runs the script, and makes a `recording` of its `steps` and its `memory`
    saves.py        keeps the script's own checkpoints small
    report/         the problems, the figures and the model of a step's time

The null GPU:
    build.py        compiles `null_gpu.c`, the stub; `stub.py` is its interface in Python
    device.py       one process's null GPU, which takes the stub's calls
    operators.py    computes torch's operators on the CPU, with `counterparts` and `attention`
    randomness.py   gives them random values that follow CUDA's generator
    interpreter.py  computes our Triton kernels, whose launches triton_launches.py intercepts
    command_log.py  the log of launches and waits, with each kernel's `costs`
    nccl.py         turns NCCL's calls into `collectives`, as `gloo.py` does Gloo's
    groups.py       finds out which group a communicator belongs to

The stub is a preloaded C file that takes the calls of CUDA and NCCL, so torch's own code decides
streams, batches and memory. Each operator's CUDA kernel is wrapped in the dispatcher, and where all
values are computed, a kernel launched outside a wrapper is an error. Streams and events carry
vector clocks of NCCL's launches, which say what a result must wait for.

This folder is built on private interfaces of torch and Triton. Importing it loads neither.
"""

from .launch import VALUES, DryRunOptions, check_ranks, start
