if(NOT TARGET emulator)
  return()
endif()

# The planted faults are compiled as the real kernels are.
get_source_file_property(kernel_options ${PROJECT_SOURCE_DIR}/cuda/attention_forward.cu
  TARGET_DIRECTORY emulated_backend COMPILE_OPTIONS)
set_source_files_properties(faults_test.cpp wrappers.cu PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "${kernel_options}")
preftune_test(kernels emulated_backend operation_cases)

find_path(CUTLASS_INCLUDE_DIR cute/atom/mma_traits_sm80.hpp)
if(CUTLASS_INCLUDE_DIR)
  target_sources(kernels_test PRIVATE fragments_against_cute.cpp)
  list(TRANSFORM CUDAToolkit_INCLUDE_DIRS APPEND /cccl OUTPUT_VARIABLE cccl_folders)
  target_include_directories(kernels_test SYSTEM PRIVATE ${CUTLASS_INCLUDE_DIR} ${cccl_folders})
else()
  message(STATUS "The fragment layouts are not checked against CuTe: CUTLASS's headers were not found")
endif()

add_executable(wrappers_test wrappers.cu)
target_link_libraries(wrappers_test PRIVATE emulated_backend)
target_compile_options(wrappers_test PRIVATE -O0)
add_test(NAME wrappers COMMAND wrappers_test)
add_test(NAME wrappers_sm_75 COMMAND wrappers_test)
set_tests_properties(wrappers_sm_75 PROPERTIES ENVIRONMENT PREFTUNE_EMULATOR_SM=75)

# The same source for a real GPU. A file has one language in a folder, so nvcc gets a copy.
if(TARGET preftune_cuda)
  preftune_enable_cuda()
  configure_file(wrappers.cu wrappers_gpu.cu COPYONLY)
  add_executable(wrappers_gpu_test ${CMAKE_CURRENT_BINARY_DIR}/wrappers_gpu.cu
    ${PROJECT_SOURCE_DIR}/cuda/blocking.cpp ${PROJECT_SOURCE_DIR}/cuda/handles.cpp ${PROJECT_SOURCE_DIR}/cuda/status.cpp)
  get_target_property(nvcc_options preftune_cuda COMPILE_OPTIONS)
  set_target_properties(wrappers_gpu_test PROPERTIES
    CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY None COMPILE_OPTIONS "${nvcc_options}")
  target_include_directories(wrappers_gpu_test PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(wrappers_gpu_test PRIVATE preftune::base cuda_headers CUDA::cudart_static)
endif()

add_subdirectory(attention)
