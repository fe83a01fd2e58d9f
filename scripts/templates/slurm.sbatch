#!/usr/bin/env bash
# One rank for each GPU, started by srun. Activate your environment, then:
#
#   sbatch --nodes=4 --ntasks-per-node=8 --gpus-per-node=8 slurm.sbatch python train.py
#   sbatch --nodes=4 --ntasks-per-node=8 --gpus-per-node=8 slurm.sbatch parallel-state doctor --tp 8
#
# Add --exclusive for all CPUs of the nodes, or --cpus-per-task: Slurm's default is one for a rank.
# Do not use --gpus-per-task, which may hide from NCCL the other GPUs of a node.
# Add --network=sharp for use_sharp=True. Leave MASTER_ADDR and MASTER_PORT unset: init_distributed() takes
# the step's first host, and a port that depends on the job and the step.
#
# The ranks get SIGTERM two minutes before the time limit: raise that if two steps and a save take longer.
# A script of your own sees it in parallel_state.stop_requested().
# A pre-empted job is requeued, and runs the same command again, which should go on from its last checkpoint:
#
#   sbatch ... slurm.sbatch parallel-state train --tp 8 --steps 100000 --save run --save-every 500
#
#SBATCH --job-name=parallel-state
#SBATCH --output=%x-%j.log
#SBATCH --open-mode=append
#SBATCH --signal=TERM@120
#SBATCH --requeue
set -euo pipefail
[ $# -gt 0 ] || { echo "usage: sbatch [options] slurm.sbatch COMMAND [ARGUMENT...]" >&2; exit 2; }

# Python, autograd and NCCL's proxy each keep a CPU busy. Without --cpus-per-task, the ranks of a
# node share out the CPUs that the job has there, going by its smallest node.
counts() { tr , '\n' <<<"$1" | cut -d '(' -f 1 | sort -n; } # Slurm writes them as "64(x3),32"
cpus=${SLURM_CPUS_PER_TASK:-}
if [ -z "$cpus" ]; then
  node_cpus=$(counts "${SLURM_JOB_CPUS_PER_NODE:-1}" | sed -n 1p)
  node_ranks=${SLURM_NTASKS_PER_NODE:-$(counts "${SLURM_TASKS_PER_NODE:-1}" | tail -n 1)}
  # Slurm gives a rank whole cores. If those add up to more than the job has, srun waits for ever.
  threads=$(sinfo -h --exact -n "$SLURM_JOB_NODELIST" -o %Z | sort -n | tail -n 1) || true
  threads=${threads:-2} # of a core
  cores=$((node_cpus / node_ranks / threads))
  cpus=$((cores > 0 ? cores * threads : 1))
fi

export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$cpus}
export PYTHONUNBUFFERED=1
# Triton's default cache is in the home folder. Hosts that share it over NFS fail with "Stale file handle".
# Set TRITON_CACHE_DIR to another local folder if /tmp is mounted noexec, or shared with users whom you do not trust.
[ -n "${TRITON_HOME:-}" ] || export TRITON_CACHE_DIR="${TRITON_CACHE_DIR:-/tmp/triton-cache-$UID}"
# If the hosts have several networks, name the one that joins them:
# export NCCL_SOCKET_IFNAME=eth0 GLOO_SOCKET_IFNAME=eth0

# Without --kill-on-bad-exit, the ranks that outlive a crash hold the allocation until they time out.
# Some releases of Slurm do not pass sbatch's --cpus-per-task on to srun.
exec srun --kill-on-bad-exit=1 --cpus-per-task="$cpus" "$@"
