#!/usr/bin/env bash
# Trains inputs/qwen3-4b-long-sft.yaml on 16 x H100. From the folder that holds jobs/ and inputs/:
#
#   . build/env.sh    (or, once installed: . PREFIX/share/preftune/env.sh)
#   sbatch jobs/qwen3-4b-long-sft.sbatch --dataset_name FILE [--key value ...]

#SBATCH --job-name=qwen3-4b-long-sft
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --mem=256G
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

exec jobs/train.sbatch inputs/qwen3-4b-long-sft.yaml "$@"
