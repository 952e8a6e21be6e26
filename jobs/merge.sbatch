#!/usr/bin/env bash
# Turns a checkpoint, or an adapter and its base, into a Hugging Face folder. It is one process, and needs no GPU.
#
#   . build/env.sh    (or, once installed: . PREFIX/share/preftune/env.sh)
#   sbatch jobs/merge.sbatch CHECKPOINT OUT [--save_dtype fp32] [--merge_lora]
#
# OUT gets its model only once that is whole, so a merge that Slurm interrupts and requeues just starts again.

#SBATCH --job-name=preftune-merge
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=4
#SBATCH --mem=8G
#SBATCH --time=02:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

if (($# == 0)) || ! command -v preftune-merge >/dev/null; then
  echo "usage: . build/env.sh && sbatch jobs/merge.sbatch CHECKPOINT OUT [--key value ...]" >&2
  exit 2
fi
exec preftune-merge "$@"
