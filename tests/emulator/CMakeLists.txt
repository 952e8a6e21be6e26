# `emulator` stands in for a GPU, the CUDA runtime, cuBLASLt, cuDNN and NCCL. `emulated_backend` is cuda/ as the host compiler
# builds it, and `cuda_emulated` is the module made of the two, which is never installed.
if(NOT TARGET cuda_headers)
  message(STATUS "The emulated CUDA module is skipped: it needs the headers of CUDA 12 or later, cuBLAS and NCCL")
  return()
endif()
find_package(Boost REQUIRED CONFIG COMPONENTS context GLOBAL)
find_package(MPI REQUIRED COMPONENTS C GLOBAL)
find_library(DNNL_LIBRARY dnnl REQUIRED)
find_path(DNNL_INCLUDE_DIR oneapi/dnnl/dnnl.h REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "_test\\.cpp$")
add_library(emulator STATIC ${sources} ${PROJECT_SOURCE_DIR}/cuda/status.cpp)
preftune_compile_in_batches(emulator APART cuda)
target_include_directories(emulator PUBLIC ${PROJECT_SOURCE_DIR}/tests include)
target_include_directories(emulator SYSTEM PRIVATE ${DNNL_INCLUDE_DIR})
target_compile_definitions(emulator PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
target_compile_options(emulator PUBLIC -fno-strict-aliasing -Wno-unknown-pragmas)
target_link_libraries(emulator PUBLIC cuda_headers preftune::backend PRIVATE Boost::context MPI::MPI_C ${DNNL_LIBRARY})

file(GLOB kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/cuda/*.cu)
file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/cuda/*.cpp)
list(FILTER sources EXCLUDE REGEX "/(module|status|cudnn_library[^/]*)\\.cpp$")
# A misaligned vector access faults on a GPU but not on x86, so it is made to trap.
set_source_files_properties(${kernels} PROPERTIES
  LANGUAGE CXX COMPILE_OPTIONS "-fsanitize=alignment;-fsanitize-undefined-trap-on-error;-includeemulator/stores.h")
add_library(emulated_backend STATIC ${kernels} ${sources})
target_link_libraries(emulated_backend PUBLIC emulator)

add_library(cuda_emulated MODULE ${PROJECT_SOURCE_DIR}/cuda/module.cpp)
preftune_cuda_module(cuda_emulated ${PROJECT_BINARY_DIR}/emulated)
target_link_libraries(cuda_emulated PRIVATE emulated_backend)

preftune_test(emulator emulator)
