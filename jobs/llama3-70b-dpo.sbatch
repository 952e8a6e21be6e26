#!/usr/bin/env bash
# Trains inputs/llama3-70b-dpo.yaml on 32 x H100. From the folder that holds jobs/ and inputs/:
#
#   . build/env.sh    (or, once installed: . PREFIX/share/preftune/env.sh)
#   sbatch jobs/llama3-70b-dpo.sbatch --dataset_name FILE [--key value ...]

#SBATCH --job-name=llama3-70b-dpo
#SBATCH --nodes=4
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --mem=288G
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

exec jobs/train.sbatch inputs/llama3-70b-dpo.yaml "$@"
