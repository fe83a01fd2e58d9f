#!/usr/bin/env bash
# One rank for each GPU, started by srun. Activate your environment, then:
#
#   sbatch --nodes=4 --ntasks-per-node=8 --gpus-per-node=8 slurm.sbatch python train.py
#   sbatch --nodes=4 --ntasks-per-node=8 --gpus-per-node=8 slurm.sbatch parallel-state doctor --tp 8
#
# Add --network=sharp for use_sharp=True. Leave MASTER_ADDR and MASTER_PORT unset: init_distributed() takes
# the step's first host, and a port that depends on the job and the step.
#
#SBATCH --job-name=parallel-state
#SBATCH --output=%x-%j.log
set -euo pipefail
[ $# -gt 0 ] || { echo "usage: sbatch [options] slurm.sbatch COMMAND [ARGUMENT...]" >&2; exit 2; }

export OMP_NUM_THREADS=${OMP_NUM_THREADS:-${SLURM_CPUS_PER_TASK:-1}}
export PYTHONUNBUFFERED=1
# If the hosts have several networks, name the one that joins them:
# export NCCL_SOCKET_IFNAME=eth0 GLOO_SOCKET_IFNAME=eth0

# Without --kill-on-bad-exit, the ranks that outlive a crash hold the allocation until they time out.
# Some releases of Slurm do not pass sbatch's --cpus-per-task on to srun.
exec srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" "$@"
