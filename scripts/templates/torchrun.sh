#!/usr/bin/env bash
# One torchrun on each host, with one rank for each GPU. Run the same line on every host:
#
#   HEAD=node1 NODES=2 bash torchrun.sh train.py
#   HEAD=node1 NODES=2 bash torchrun.sh -m parallel_state_cli doctor --tp 8
#
# HEAD is one of the hosts, by a name that it and the others resolve to its real address. With RESTARTS above 0,
# torchrun starts all ranks again after a failure, so the script should resume from its last checkpoint.
set -euo pipefail
[ $# -gt 0 ] || { echo "usage: HEAD=host NODES=n bash torchrun.sh SCRIPT [ARGUMENT...]" >&2; exit 2; }

export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
# Triton's default cache is in the home folder. Hosts that share it over NFS fail with "Stale file handle".
# Set TRITON_CACHE_DIR to another local folder if /tmp is mounted noexec, or shared with users whom you do not trust.
[ -n "${TRITON_HOME:-}" ] || export TRITON_CACHE_DIR="${TRITON_CACHE_DIR:-/tmp/triton-cache-$UID}"
# If the hosts have several networks, name the one that joins them:
# export NCCL_SOCKET_IFNAME=eth0 GLOO_SOCKET_IFNAME=eth0

exec torchrun \
  --nnodes="${NODES:?set NODES to the number of hosts}" \
  --nproc-per-node="${RANKS_PER_HOST:-gpu}" \
  --rdzv-backend=c10d \
  --rdzv-endpoint="${HEAD:?set HEAD to one of the hosts}:${PORT:-29400}" \
  --rdzv-id="${JOB:-parallel-state}" \
  --max-restarts="${RESTARTS:-0}" \
  "$@"
