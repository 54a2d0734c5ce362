#!/bin/bash
# sbatch one-node.sbatch intents.yaml [key=value…] [--out DIR]. Submitting it again resumes the sweep.
#SBATCH --job-name=sweepwright
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --time=04:00:00
# Five minutes before the end, trials save a checkpoint and the sweep stops.
#SBATCH --signal=B:USR1@300
# Jobs of this name run one after another, so several can be queued for a long sweep.
#SBATCH --dependency=singleton

exec sweepwright run "$@"  # exec, or the signal would reach only this shell
