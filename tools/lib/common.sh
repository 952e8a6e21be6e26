# What every script in tools/ starts with: strict mode, the project's folders, and messages.
# shellcheck shell=bash disable=SC2034 # The scripts use the variables.
set -euo pipefail
shopt -s inherit_errexit

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
deps=$(realpath -m "${PREFTUNE_DEPS:-${XDG_CACHE_HOME:-$HOME/.cache}/preftune}")
script=$(realpath "$0")
# nproc would report OMP_NUM_THREADS rather than the cores.
cores=$(env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc)
cd "$root"

say() { printf '%s: %s\n' "${script#"$root"/}" "$*" >&2; }

die() {
  say "$*"
  exit 1
}

have() { command -v "$1" >/dev/null; }

# Prints the comment that opens the running script.
usage() { sed -n '2,/^[^#]/s/^# \?//p' "$script"; }

bad_option() {
  say "unknown option $1; see --help"
  exit 2
}

# Prints one line for each GPU of this host: its compute capability, such as 9.0.
gpu_capabilities() {
  nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -E '^[0-9]+\.[0-9]+$' || true
}

# Prints the value of one entry of build/CMakeCache.txt, or nothing.
cmake_cached() { sed -n "s/^$1:[A-Z]*=//p" build/CMakeCache.txt 2>/dev/null || true; }
