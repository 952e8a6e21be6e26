find_package(OpenMP REQUIRED GLOBAL COMPONENTS CXX)
find_package(hwy REQUIRED GLOBAL)
preftune_built_with(Highway "${hwy_VERSION}")
# Debian's CMake package for oneDNN demands the OpenCL headers, which the CPU engine has no use for.
find_library(DNNL_LIBRARY dnnl REQUIRED)
find_path(DNNL_INCLUDE_DIR oneapi/dnnl/dnnl.hpp REQUIRED)

preftune_library(cpu PUBLIC preftune::backend PRIVATE ${DNNL_LIBRARY} hwy::hwy OpenMP::OpenMP_CXX APART cpu)
target_include_directories(preftune_cpu SYSTEM PRIVATE ${DNNL_INCLUDE_DIR})

# Highway compiles a file once for each target, so there are few: AVX2, AVX-512, NEON, and one value at a time for the
# rest. Only our own products have a use for the targets that multiply bf16, which Highway has from version 1.2.
target_compile_definitions(preftune_cpu PRIVATE HWY_BROKEN_EMU128=1)
set(targets HWY_SCALAR|HWY_NEON|HWY_AVX2|HWY_AVX3)
get_target_property(sources preftune_cpu SOURCES)
foreach(source IN LISTS sources)
  set(extra "")
  if(source MATCHES "(attention_[a-z]+|few_rows|packed_product)\\.cpp$" AND hwy_VERSION VERSION_GREATER_EQUAL 1.2)
    set(extra |HWY_AVX3_ZEN4|HWY_AVX3_SPR)
  endif()
  set_source_files_properties(${source} PROPERTIES COMPILE_DEFINITIONS "HWY_DISABLED_TARGETS=(~(${targets}${extra}))")
endforeach()

# NF4 rounds a scale's product before the sum, so the two must not fuse.
set_source_files_properties(dequantize.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
