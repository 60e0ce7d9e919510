#!/usr/bin/env bash
# Not run on a real cluster. See docs/clusters.md.
#SBATCH --nodes=3 --ntasks-per-node=1 --cpus-per-task=8 --time=00:30:00
set -euo pipefail

RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN RAY_USAGE_STATS_ENABLED=0
address=$(hostname --ip-address | cut -d' ' -f1):6379  # this script runs on the first node
others=$((SLURM_NNODES - 1))

ray start --head --block --port 6379 --num-cpus "$SLURM_CPUS_PER_TASK" &
timeout 120 bash -c "until ray health-check --address $address; do sleep 2; done"
srun --nodes "$others" --ntasks "$others" --exclude "$SLURMD_NODENAME" \
    ray start --block --address "$address" --num-cpus "$SLURM_CPUS_PER_TASK" &

# Slices spread over the nodes that have joined by the time the fleet starts.
RAY_ADDRESS=$address timeout 120 python -c "
import time, ray
ray.init()
while len(ray.nodes()) < $SLURM_NNODES: time.sleep(1)"
RAY_ADDRESS=$address byways run "$@"  # Slurm ends Ray with the job
