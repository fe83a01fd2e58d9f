#!/usr/bin/env bash
# One rank for each GPU, started by Open MPI or MPICH. Activate your environment, then:
#
#   HOSTS=node1,node2 RANKS_PER_HOST=8 bash mpirun.sh python train.py
#
# Without HOSTS all ranks run here. init_distributed() learns the address of rank 0 through mpi4py; where that
# is not installed, export MASTER_ADDR as the first host.
# Under Open MPI, a SIGTERM for this script reaches the ranks as SIGUSR1.
set -euo pipefail
[ $# -gt 0 ] || { echo "usage: [HOSTS=a,b] [RANKS_PER_HOST=8] bash mpirun.sh COMMAND [ARGUMENT...]" >&2; exit 2; }

mpirun=${MPIRUN:-mpirun}
per_host=${RANKS_PER_HOST:-8}
IFS=, read -ra hosts <<<"${HOSTS:-localhost}"
slots=$(printf "%s:$per_host," "${hosts[@]}")

export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
export PYTHONUNBUFFERED=1
# Triton's default cache is in the home folder. Hosts that share it over NFS fail with "Stale file handle".
# Set TRITON_CACHE_DIR to another local folder if /tmp is mounted noexec, or shared with users whom you do not trust.
[ -n "${TRITON_HOME:-}" ] || export TRITON_CACHE_DIR="${TRITON_CACHE_DIR:-/tmp/triton-cache-$UID}"

options=(-n $((${#hosts[@]} * per_host)))
if [[ $("$mpirun" --version 2>&1) == *Open* ]]; then
  # Open MPI pins a rank to one core, and passes on only the variables that it is told to.
  options+=(--host "${slots%,}" --bind-to none)
  for name in $(compgen -e); do
    case $name in
      # The GPUs that this host was given need not be those of another.
      CUDA_VISIBLE_DEVICES) ;;
      *PATH | PYTHON* | MASTER_* | PARALLEL_STATE_* | OMP_* | LD_PRELOAD | NUM_GPUS_PER_IB_BLOCK | \
        CUBLAS_* | CUDA_* | NVTE_* | PYTORCH_* | TORCH_* | TRITON_* | UB_* | \
        FI_* | GLOO_* | NCCL_* | UCC_* | UCX_*)
        options+=(-x "$name")
        ;;
    esac
  done
  # After SIGTERM it gives the ranks one second, too little for a save. SIGUSR1 it only passes on.
  "$mpirun" "${options[@]}" "$@" <&0 &
  trap 'kill -USR1 $!' TERM
  # Ctrl-C reaches it without us. On a second SIGINT within 5 s it would exit, and leave the ranks running.
  interrupt_if_still_running() {
    for _ in {1..60}; do
      kill -0 $! 2>/dev/null || return 0
      sleep 0.1
    done
    kill -INT $!
  }
  trap interrupt_if_still_running INT
  while kill -0 $! 2>/dev/null; do wait $! || true; done # a signal ends one wait
  wait $!
else
  exec "$mpirun" "${options[@]}" -hosts "${slots%,}" "$@"
fi
