# A bundle's build/env.sh: puts its programs and its Open MPI in use, wherever it was unpacked.
# shellcheck shell=bash
preftune_bundle=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
export OPAL_PREFIX=$preftune_bundle/runtime PMIX_PREFIX=$preftune_bundle/runtime PRTE_PREFIX=$preftune_bundle/runtime
export PATH=$preftune_bundle/build/bin:$preftune_bundle/runtime/bin:$PATH
export LD_LIBRARY_PATH=$preftune_bundle/runtime/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}

# cuBLASLt and NCCL may be in a toolkit that the loader does not know, or come only with PyTorch.
while read -r preftune_folder; do
  for preftune_library in "$preftune_folder"/{lib64,nvidia/*/lib}/lib{cublasLt,nccl}.so.*; do
    if [[ -f $preftune_library ]]; then LD_LIBRARY_PATH+=:${preftune_library%/*}; fi
  done
done < <(
  echo "${CUDA_HOME:-/usr/local/cuda}"
  python3 -c 'import sys; print(*sys.path, sep="\n")' 2>/dev/null
)

# A bundle runs on one host, which may have no network at all.
export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,sm
# shellcheck source=tools/lib/mpi-settings.sh
source "$preftune_bundle/tools/lib/mpi-settings.sh"
unset preftune_bundle preftune_folder preftune_library
