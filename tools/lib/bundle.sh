# Packs what tools/gpu-check runs, for a host with no network, conda or compiler. The bundle has the repository's layout,
# plus runtime/ with Open MPI and the environment's libraries. cuBLASLt, NCCL and glibc (2.34 or later) are the host's.
# shellcheck shell=bash disable=SC2154 # common.sh sets the variables.

# pack_bundle ARCHIVE SCRATCH BINARY...: the binaries are paths under build/.
pack_bundle() {
  local archive=$1 bundle=$2/preftune-gpu-check prefix strip library
  shift 2
  prefix=$(cmake_cached CMAKE_PREFIX_PATH)
  [[ -d $prefix/conda-meta ]] || die "--pack needs the conda-forge environment, because Debian's Open MPI cannot be moved"

  strip=$("$prefix/bin/gcc" -print-prog-name=strip)
  mkdir -p "$bundle/runtime/lib"
  cp -r --parents "$@" tools/{gpu-check,benchmark,operation-benchmark} tools/lib/*.{sh,py} \
    inputs/{*/config.json,plain-chat.jinja} tests/conformance/{check,cases,data,models} "$bundle"
  cp tools/lib/bundle-env.sh "$bundle/build/env.sh"
  (cd "$prefix" && cp -rP --parents bin/{mpirun,prte,prted,prterun} lib/pmix share/{openmpi,pmix,prte} \
    etc/{openmpi,pmix,prte}* "$bundle/runtime")
  ldd "$@" "$prefix"/bin/{mpirun,prte,prted} "$prefix"/lib/pmix/*.so | awk '$2 == "=>" { print $3 }' | sort -u |
    while read -r library; do
      if [[ $library == "$prefix"/* ]]; then cp -L "$library" "$bundle/runtime/lib"; fi
    done
  (cd "$bundle" && "$strip" --strip-unneeded "$@" runtime/lib/*.so*)
  git describe --always --dirty >"$bundle/build/revision" 2>/dev/null || true

  tar -C "$bundle/.." -c preftune-gpu-check | xz -2 --threads "$cores" >"$archive"
  local mebibytes=$(($(stat -c %s "$archive") >> 20))
  ((mebibytes < 60)) || die "$archive has $mebibytes MiB, and must stay under 60: set PREFTUNE_CUDA_ARCHITECTURES"
  say "wrote $archive ($mebibytes MiB), for $(cmake_cached CMAKE_CUDA_ARCHITECTURES). On the GPU host, run:"
  say "  tar -xf ${archive##*/} && preftune-gpu-check/tools/gpu-check"
}
