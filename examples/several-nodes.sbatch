#!/bin/bash
# sbatch several-nodes.sbatch intents.yaml [key=value…] [--out DIR], from a folder that all nodes share.
#SBATCH --job-name=sweepwright
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --dependency=singleton
set -euo pipefail

RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
port=$((20000 + SLURM_JOB_ID % 10000))
head=$(python -c 'import ray; print(ray.util.get_node_ip_address())')
# Left to itself, Ray would take the whole node.
granted=(--block --num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus="${SLURM_GPUS_ON_NODE:-0}" --resources='{"TPU": 0}'
    --memory=$((SLURM_MEM_PER_NODE * 2**20)) --object-store-memory=$((200 * 2**20)))

ray start --head --port="$port" --include-dashboard=false "${granted[@]}" &
others=$((SLURM_JOB_NUM_NODES - 1))
srun --nodes="$others" --ntasks="$others" --cpus-per-task="$SLURM_CPUS_PER_TASK" --exclude="$SLURMD_NODENAME" \
    ray start --address="$head:$port" "${granted[@]}" &

# The sweep plans for the nodes that are there when it starts.
timeout 600 python - "$head:$port" <<'END'
import os, sys, time, ray
ray.init(address=sys.argv[1], logging_level="error")
while len(ray.nodes()) < int(os.environ["SLURM_JOB_NUM_NODES"]):
    time.sleep(1)
END

exec sweepwright run "$@" resources.address="$head:$port"
