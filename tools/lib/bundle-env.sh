# A bundle's build/env.sh: puts its programs and its Open MPI in use, wherever it was unpacked.
# shellcheck shell=bash
preftune_bundle=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
export OPAL_PREFIX=$preftune_bundle/runtime PMIX_PREFIX=$preftune_bundle/runtime PRTE_PREFIX=$preftune_bundle/runtime
export PATH=$preftune_bundle/build/bin:$preftune_bundle/runtime/bin:$PATH

# cuBLASLt, NCCL and cuDNN may come only with PyTorch, or be in a toolkit that the loader does not know. PyTorch's come
# first, because it must not meet another cuBLASLt than its own.
while read -r preftune_folder; do
  for preftune_library in "$preftune_folder"/{lib64,nvidia/*/lib}/lib{cublasLt,nccl,cudnn}.so.*; do
    if [[ -f $preftune_library && :${LD_LIBRARY_PATH:-}: != *":${preftune_library%/*}:"* ]]; then
      export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}${preftune_library%/*}
    fi
  done
done < <(
  "${PREFTUNE_PYTHON:-python3}" -c 'import sys; print(*sys.path, sep="\n")' 2>/dev/null || true
  echo "${CUDA_HOME:-/usr/local/cuda}"
)

# A bundle runs on one host, which may have no network at all.
export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,sm
# shellcheck source=tools/lib/mpi-settings.sh
source "$preftune_bundle/tools/lib/mpi-settings.sh"
unset preftune_bundle preftune_folder preftune_library
