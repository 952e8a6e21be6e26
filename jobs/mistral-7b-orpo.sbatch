#!/usr/bin/env bash
# Trains inputs/mistral-7b-orpo.yaml on 4 x A6000. From the folder that holds jobs/ and inputs/:
#
#   . build/env.sh    (or, once installed: . PREFIX/share/preftune/env.sh)
#   sbatch jobs/mistral-7b-orpo.sbatch --dataset_name FILE [--key value ...]

#SBATCH --job-name=mistral-7b-orpo
#SBATCH --nodes=1
#SBATCH --gpus-per-node=4
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --mem=128G
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

exec jobs/train.sbatch inputs/mistral-7b-orpo.yaml "$@"
