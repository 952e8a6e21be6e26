# Packs what tools/gpu-check runs, for a host with no network, conda or compiler. The bundle has the repository's layout,
# plus runtime/ with Open MPI and the environment's libraries, and wheels/ with TRL. It has the emulator too, so that it
# can be rehearsed as it is. cuBLASLt, NCCL, cuDNN, Python and glibc (2.34 or later) are the host's.
# shellcheck shell=bash disable=SC2154 # common.sh sets the variables.

# pack_bundle ARCHIVE: prints the architectures that it is built for.
pack_bundle() {
  local archive=$1 prefix scratch bundle strip patchelf wheels file
  prefix=$(cmake_cached CMAKE_PREFIX_PATH)
  [[ -d $prefix/conda-meta ]] || die "--pack needs the conda-forge environment, because Debian's Open MPI cannot be moved"
  local binaries=(build/bin/preftune{,-merge} build/{,emulated/}lib/preftune/cuda.so
    build/tests/bin/{wrappers_test,wrappers_gpu_test,cuda_test,attention_kernels_test,cuda_ranks_test,operation_benchmark})
  for file in "${binaries[@]}"; do [[ -f $file ]] || die "$file is missing: run tools/setup --tests"; done
  strip=$("$prefix/bin/gcc" -print-prog-name=strip)
  patchelf=$(packing_environment)/bin/patchelf
  wheels=$(bundled_wheels)
  scratch=$(mktemp -d)
  # shellcheck disable=SC2064 # The variable is gone by then.
  trap "rm -rf '$scratch'" EXIT
  bundle=$scratch/preftune-gpu-check

  mkdir -p "$bundle"/{runtime/lib,build/emulated/bin}
  cp -r --parents "${binaries[@]}" pyproject.toml tools/{gpu-check,benchmark,operation-benchmark} \
    tools/lib/{*.sh,*.py,gpu_check/*.py} inputs/{*/config.json,plain-chat.jinja} \
    tests/conformance/{check,cases,current,data,models} tests/e2e/*.{py,json} "$bundle"
  [[ ! -d build/share/preftune/licenses ]] || cp -r --parents build/share/preftune/licenses "$bundle"
  cp -r "$wheels" "$bundle/wheels"
  cp tools/lib/bundle-env.sh "$bundle/build/env.sh"
  git describe --always --dirty >"$bundle/build/revision" 2>/dev/null || true
  (cd "$prefix" && cp -rP --parents bin/{mpirun,prte,prted,prterun} lib/pmix share/{openmpi,pmix,prte} \
    etc/{openmpi,pmix,prte}* "$bundle/runtime")
  ldd "${binaries[@]}" "$prefix"/bin/{mpirun,prte,prted} "$prefix"/lib/pmix/*.so | awk '$2 == "=>" { print $3 }' |
    sort -u | while read -r file; do
    if [[ $file == "$prefix"/* ]]; then cp -L "$file" "$bundle/runtime/lib"; fi
  done
  (
    cd "$bundle" || exit
    "$strip" --strip-unneeded "${binaries[@]}" runtime/lib/*.so*
    # On LD_LIBRARY_PATH, these libraries would also stand in for those of the host's PyTorch.
    # shellcheck disable=SC2016 # The loader expands $ORIGIN.
    "$patchelf" --force-rpath --set-rpath '$ORIGIN/../../runtime/lib:$ORIGIN/../../../runtime/lib:$ORIGIN/../../../../runtime/lib' \
      "${binaries[@]}"
    ln build/bin/preftune{,-merge} build/emulated/bin
  )
  tar -C "$scratch" --sort=name -c preftune-gpu-check | xz --x86 --lzma2=preset=4,dict=16MiB --threads "$cores" >"$archive"
  cmake_cached CMAKE_CUDA_ARCHITECTURES
}
