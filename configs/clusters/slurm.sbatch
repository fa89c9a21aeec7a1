#!/usr/bin/env bash
# From a clone on a shared mount, after `make install` on a GPU node:
#   sbatch configs/clusters/slurm.sbatch study.yaml [key=value ...]
# A job that is requeued or runs out of time resumes when it runs again.
#SBATCH --job-name=chiscope
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
set -euo pipefail

export PATH="$PWD/.venv/bin:$PATH" RAY_USAGE_STATS_ENABLED=0
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export RAY_ADDRESS="$head:6379"

srun --overlap --nodes=1 --ntasks=1 --nodelist="$head" ray start --head --port=6379 --block &
until ray health-check 2>/dev/null; do sleep 2; done
if ((SLURM_JOB_NUM_NODES > 1)); then
  workers=$((SLURM_JOB_NUM_NODES - 1))
  srun --overlap --nodes="$workers" --ntasks="$workers" --exclude="$head" \
    ray start --address="$RAY_ADDRESS" --block &
fi

# Replicas that have no GPU yet take one as the other nodes join.
chiscope run "$@" cluster.max_replicas=$((SLURM_JOB_NUM_NODES * SLURM_GPUS_ON_NODE))
