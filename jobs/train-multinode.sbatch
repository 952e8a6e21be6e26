#!/usr/bin/env bash
# Trains a recipe on several nodes, as train.sbatch does on one. From the folder that holds jobs/ and inputs/:
#
#   . build/env.sh    (or, once installed: . PREFIX/share/preftune/env.sh)
#   sbatch [--nodes N] jobs/train-multinode.sbatch RECIPE.yaml [--key value ...]
#
# All nodes must see the build, the model, the rows and output_dir under the same paths.

#SBATCH --job-name=preftune
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --mem=256G
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

exec jobs/train.sbatch "$@"
