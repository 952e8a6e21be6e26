# Uses an installed prefix, for tools/check-install. Only the tiny model comes from the checkout.
# shellcheck shell=bash source=tools/lib/common.sh disable=SC2154 # The script sets `scratch`.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

check_libraries() {
  local file
  for file in "$1"/bin/preftune{,-merge} "$1"/lib/preftune/*.so; do
    [[ -f $file ]] || continue
    if ldd "$file" | grep -F -e 'not found' -e "$root/build"; then die "$file lacks those libraries"; fi
  done
}

train_until_stopped() {
  "${train[@]}" --output_dir stopped --max_steps 100000 </dev/null >stopped.log 2>&1 &
  local launcher=$! status=0
  while [[ ! -s stopped/metrics.jsonl ]] && kill -0 $launcher 2>/dev/null; do sleep 0.05; done
  kill -USR1 $launcher 2>/dev/null || true
  wait $launcher || status=$?
  ((status == 75)) || die "after SIGUSR1 the launcher's status is $status, not 75: $(<stopped.log)"
}

train_quietly() { "${train[@]}" "$@" </dev/null >train.log 2>&1 || die "training failed: $(<train.log)"; }

# use_prefix PREFIX [COMMIT]
use_prefix() (
  cd "$(mktemp -d -p "$scratch")"
  local python train checkpoints steps
  python=$(python3 -c 'import sys; print(sys.executable)')
  export PATH=/usr/bin:/bin:${python%/*} OMP_NUM_THREADS=1 XDG_CACHE_HOME=$PWD/cache
  export OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
  # shellcheck source=/dev/null
  source "$1/share/preftune/env.sh"
  check_libraries "$1"
  preftune --version | tee version
  [[ -z ${2:-} ]] || grep -qx "commit: $2" version || die "--version does not name the commit $2"

  cp -r "$PREFTUNE_HOME/share/preftune/inputs" "$root/tests/conformance/models/llama" .
  train=(mpirun -np 2 preftune train inputs/orpo.yaml --model_name_or_path llama --chat_template inputs/plain-chat.jinja
    --device cpu --global_batch_size 4 --lr_scheduler_type constant --warmup_steps 0 --eval_strategy no)
  train_until_stopped
  checkpoints=(stopped/checkpoint-*)
  steps=$(($(printf '%s\n' "${checkpoints[@]##*-}" | sort -n | tail -n 1) + 2))
  train_quietly --output_dir stopped --max_steps $steps --resume_from_checkpoint auto
  train_quietly --output_dir whole --max_steps $steps --save_steps $steps
  grep -q '^ranks  *2 on' train.log || die "the launcher did not start one job of two ranks: $(<train.log)"
  cmp {stopped,whole}/model.safetensors || die "the resumed run differs from the unbroken one"
  preftune-merge whole/checkpoint-$steps merged
  cmp {merged,whole}/model.safetensors || die "the merged checkpoint differs from the final model"
  preftune train inputs/demo-rloo.yaml --model_name_or_path llama --chat_template inputs/plain-chat.jinja --device cpu \
    --max_steps 1 --max_completion_length 4 --output_dir rloo --report_to wandb --python "$python -S" </dev/null >train.log 2>&1 ||
    die "Python reward functions did not run: $(<train.log)"
  grep -q rewards/brevity/mean rloo/metrics.jsonl || die "a Python reward function has no curve"
  # Under -S no client is found, and it is the installed bridge that says so.
  grep -q 'has no module wandb' train.log || die "the trackers' bridge did not run: $(<train.log)"
  preftune-report whole >/dev/null
  preftune-scale --help >/dev/null
  [[ -z $(find "$1/share/preftune" -name __pycache__) ]] || die "the tools wrote into $1, which uninstalling would leave"
  say "$1: ORPO ran on two ranks, stopped, resumed to the same bits, and merged; both Python bridges ran"
)
