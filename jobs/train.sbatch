#!/usr/bin/env bash
# Trains a recipe under Slurm. Before the time limit it saves a checkpoint and queues itself again.
#
#   . build/env.sh    (or, once installed: . PREFIX/share/preftune/env.sh)
#   sbatch jobs/train.sbatch RECIPE.yaml [--key value ...]
#   sbatch --nodes 4 --gpus-per-node 8 --ntasks-per-node 8 --mem 256G jobs/train.sbatch RECIPE.yaml
#
# Keep one task for each GPU, and never use --gpus-per-task: NCCL needs each rank to see all of its node's GPUs.
# --mem is a node's host memory: 4 GiB for each rank, and what `preftune plan` gives for offloading and for saving.
# mpirun starts the ranks. Where `srun --mpi=list` shows pmix, PREFTUNE_LAUNCHER=srun uses srun instead.
# If compute nodes have no network, first run `preftune fetch MODEL` on the login node.
#
# sbatch runs a copy of this file from another folder, so it reads no other. The other training scripts run it.

#SBATCH --job-name=preftune
#SBATCH --nodes=1
#SBATCH --gpus-per-node=4
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --mem=128G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

# SIGUSR1 asks for a checkpoint and a requeue. SIGTERM is scancel or the time limit itself, and Slurm kills what is left
# of a job as soon as its script has ended, so this one stays for the ranks.
stopping=false cancelled=false
trap 'stopping=true' USR1
trap 'stopping=true cancelled=true' TERM

set -u
if (($# == 0)) || ! program=$(command -v preftune); then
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

# One task of an array has the array's own number as its SLURM_JOB_ID, and that would name them all.
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}}
job=${job:-${SLURM_JOB_ID:-}}

# Slurm 22.05 does not set this, and passes on the value of a job from which this one was submitted.
for pause in 0 1 4; do
  [[ -n $job ]] || break
  sleep "$pause" # A busy controller may not answer at first.
  end=$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs "$job" --format %e) || continue
  if [[ $end =~ ^[0-9]+$ ]]; then export SLURM_JOB_END_TIME=$end; else unset SLURM_JOB_END_TIME; fi
  break
done

# The ranks are asked to stop 10 minutes before the end, or 20 on several nodes, but never before four fifths of the
# time have passed. A line `#SBATCH --signal` cannot say that: under a short limit, Slurm would send its signal at once.
stop_at=''
if [[ ${SLURM_JOB_END_TIME:-} =~ ^[0-9]+$ ]] && ((left = SLURM_JOB_END_TIME - $(date +%s), left > 0)); then
  margin=$((${SLURM_JOB_NUM_NODES:-1} > 1 ? 1200 : 600))
  stop_at=$((SECONDS + left - (margin < left / 5 ? margin : left / 5)))
fi

# With this, preftune resumes from output_dir after a requeue, and also at the first start, unless the flags or the recipe
# set resume_from_checkpoint or overwrite_output_dir.
export PREFTUNE_BATCH_JOB=${job:-none}
export CUDA_DEVICE_ORDER=PCI_BUS_ID

# SIGUSR1 would kill the launcher or a rank that has not yet set its handler, so both start with it ignored.
shielded=(sh -c 'trap "" USR1; exec "$@"' sh)
"${shielded[@]}" "${launcher[@]}" "${shielded[@]}" "$program" train "$@" &
launched=$!

due=0 rank='' seen=0
while sleep 0.5; kill -0 "$launched" 2>/dev/null; do
  if [[ -n $stop_at ]] && ((SECONDS >= stop_at)); then stopping=true; fi
  # An ignored request is lost, so it is repeated.
  if $stopping && ((SECONDS >= due)); then
    kill -USR1 "$launched" 2>/dev/null
    due=$((SECONDS + 2))
  fi
  # When a node is cut off the ranks end by themselves, but mpirun waits for that node until TCP gives up.
  if [[ ${launcher[0]} == mpirun && -z $rank ]]; then rank=$(pgrep --oldest --parent "$launched" --exact preftune); fi
  if [[ -z $rank ]] || kill -0 "$rank" 2>/dev/null; then
    seen=$SECONDS
  elif ((SECONDS - seen > 20)); then
    echo "the ranks have ended and mpirun has not, so it is killed" >&2
    kill -KILL "$launched"
  fi
done
wait "$launched"
status=$?

# A cancelled mpirun can end before its ranks do.
for _ in {1..50}; do
  if ! $cancelled || ! pgrep --session 0 --runstates D,R,S --exact preftune >/dev/null; then break; fi
  sleep 0.1
done

# 75: stopped on request, with a checkpoint. 138: the request met a rank in the instant before it was shielded.
if ! $cancelled && ((status == 75 || status == 138)); then
  echo "queueing job $job again" >&2
  scontrol requeue "$job" ||
    echo "job $job could not be requeued. To go on, submit it again with --resume_from_checkpoint auto." >&2
fi
exit "$status"
