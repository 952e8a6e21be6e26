#!/usr/bin/env bash
# Trains inputs/gemma2-27b-qlora-orpo.yaml on 2 x A40. From the folder that holds jobs/ and inputs/:
#
#   . build/env.sh    (or, once installed: . PREFIX/share/preftune/env.sh)
#   sbatch jobs/gemma2-27b-qlora-orpo.sbatch --dataset_name FILE [--key value ...]

#SBATCH --job-name=gemma2-27b-qlora-orpo
#SBATCH --nodes=1
#SBATCH --gpus-per-node=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=4
#SBATCH --mem=32G
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

exec jobs/train.sbatch inputs/gemma2-27b-qlora-orpo.yaml "$@"
