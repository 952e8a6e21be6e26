#!/usr/bin/env bash
# Trains inputs/llama3-8b-qlora-orpo.yaml on 4 x T4. From the folder that holds jobs/ and inputs/:
#
#   . build/env.sh    (or, once installed: . PREFIX/share/preftune/env.sh)
#   sbatch jobs/llama3-8b-qlora-orpo.sbatch --dataset_name FILE [--key value ...]

#SBATCH --job-name=llama3-8b-qlora-orpo
#SBATCH --nodes=1
#SBATCH --gpus-per-node=4
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --mem=32G
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

exec jobs/train.sbatch inputs/llama3-8b-qlora-orpo.yaml "$@"
