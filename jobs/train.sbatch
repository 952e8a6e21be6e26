#!/usr/bin/env bash
# Trains a recipe under Slurm. Before the time limit it saves a checkpoint and queues itself again.
#
#   . build/env.sh
#   sbatch jobs/train.sbatch RECIPE.yaml [--key value ...]
#   sbatch --nodes 4 --gpus-per-node 8 --ntasks-per-node 8 jobs/train.sbatch RECIPE.yaml
#
# Keep one task for each GPU, and never use --gpus-per-task: NCCL needs each rank to see all of its node's GPUs.
# mpirun starts the ranks. Where `srun --mpi=list` shows pmix, PREFTUNE_LAUNCHER=srun uses srun instead.
# If compute nodes have no network, first run `preftune fetch MODEL` on the login node.

#SBATCH --job-name=preftune
#SBATCH --nodes=1
#SBATCH --gpus-per-node=4
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

set -u
if (($# == 0)) || ! command -v preftune >/dev/null; then
  echo "usage: . build/env.sh && sbatch jobs/train.sbatch RECIPE.yaml [--key value ...]" >&2
  exit 2
fi

case ${PREFTUNE_LAUNCHER:-mpirun} in
  mpirun) launcher=(mpirun --bind-to none) ;;
  srun) launcher=(srun --mpi=pmix --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}") ;;
  *)
    echo "PREFTUNE_LAUNCHER must be mpirun or srun" >&2
    exit 2
    ;;
esac

export CUDA_DEVICE_ORDER=PCI_BUS_ID
"${launcher[@]}" preftune train "$@" --resume_from_checkpoint auto &
job=$!

# Only this shell gets the warning, and passes it on. A signal also ends `wait`, which then has to be repeated.
trap 'interrupted=true; kill -USR1 "$job"' USR1
interrupted=true
while $interrupted; do
  interrupted=false
  wait "$job"
  status=$?
done

# 75: stopped on request, with a checkpoint.
if ((status == 75)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
