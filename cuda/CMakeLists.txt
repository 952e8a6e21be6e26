# The CUDA module, lib/preftune/cuda.so. tests/emulator builds the same sources with the host compiler.
set(PREFTUNE_CUDA AUTO CACHE STRING "Build the CUDA module: AUTO (wherever nvcc and NCCL are), ON or OFF")
set_property(CACHE PREFTUNE_CUDA PROPERTY STRINGS AUTO ON OFF)

# Gives a module its file name and folder, and hides all but its entry point.
function(preftune_cuda_module target folder)
  set(exports ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/exports.map)
  set_target_properties(${target} PROPERTIES
    PREFIX "" OUTPUT_NAME cuda LIBRARY_OUTPUT_DIRECTORY ${folder}/lib/preftune LINK_DEPENDS ${exports})
  target_link_options(${target} PRIVATE LINKER:--version-script=${exports} LINKER:--no-undefined LINKER:--build-id)
endfunction()

# In each folder that nvcc compiles for.
macro(preftune_enable_cuda)
  enable_language(CUDA)
  if(CMAKE_VERSION VERSION_LESS 3.25.2) # Debian 12's CMake does not know that nvcc 12 has C++20.
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  endif()
endmacro()

# For a library whose header defines PREFIX_MAJOR, PREFIX_MINOR and PREFIX_PATCH, in that order.
function(built_with_header name header prefix)
  file(STRINGS ${header} numbers REGEX "^#define ${prefix}_(MAJOR|MINOR|PATCH) ")
  list(TRANSFORM numbers REPLACE ".* " "")
  list(JOIN numbers . version)
  preftune_built_with(${name} "${version}")
endfunction()

if(CMAKE_VERSION VERSION_LESS 3.25.2)
  # Debian 12's CMake fails on a toolkit without libnvToolsExt, unless the project asks for an older CMake.
  set(CMAKE_MINIMUM_REQUIRED_VERSION 3.24)
endif()
find_package(CUDAToolkit 12 QUIET GLOBAL)
find_path(CUBLASLT_INCLUDE_DIR cublasLt.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${NCCL_ROOT} ENV NCCL_ROOT ENV NCCL_HOME ${CUDAToolkit_INCLUDE_DIRS}
  PATH_SUFFIXES include)
find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2
  HINTS ${NCCL_ROOT} ENV NCCL_ROOT ENV NCCL_HOME ${CUDAToolkit_LIBRARY_DIR} PATH_SUFFIXES lib lib64)

if(CUDAToolkit_FOUND AND CUBLASLT_INCLUDE_DIR AND NCCL_INCLUDE_DIR)
  add_library(cuda_headers INTERFACE)
  target_include_directories(cuda_headers INTERFACE ${PROJECT_SOURCE_DIR})
  target_include_directories(cuda_headers SYSTEM INTERFACE
    ${CUDAToolkit_INCLUDE_DIRS} ${CUBLASLT_INCLUDE_DIR} ${NCCL_INCLUDE_DIR})
endif()

if(NOT PREFTUNE_CUDA)
  return()
elseif(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
  set(missing "nvcc 12 or later was not found. Put it on PATH, or set CUDAToolkit_ROOT.")
  set(level STATUS)
elseif(NOT CUBLASLT_INCLUDE_DIR OR NOT TARGET CUDA::cublasLt)
  set(missing "the CUDA toolkit in ${CUDAToolkit_BIN_DIR} has no cuBLAS. Install its development package.")
  set(level WARNING)
elseif(NOT NCCL_INCLUDE_DIR OR NOT NCCL_LIBRARY)
  set(missing "NCCL was not found. Install it, or set NCCL_ROOT to the folder that holds include/nccl.h.")
  set(level WARNING)
endif()
if(missing)
  if(NOT PREFTUNE_CUDA STREQUAL AUTO)
    set(level FATAL_ERROR)
  endif()
  message(${level} "The CUDA back end cannot be built: ${missing}")
  return()
endif()

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
endif()
if(NOT CMAKE_CUDA_HOST_COMPILER AND NOT DEFINED ENV{CUDAHOSTCXX})
  set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
endif()
if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  include(architectures.cmake)
  default_cuda_architectures(architectures)
  set(CMAKE_CUDA_ARCHITECTURES ${architectures} CACHE STRING "The GPU architectures to compile for")
endif()
preftune_enable_cuda()
message(STATUS "CUDA back end: nvcc ${CMAKE_CUDA_COMPILER_VERSION}, architectures ${CMAKE_CUDA_ARCHITECTURES}")
preftune_built_with(CUDA "${CMAKE_CUDA_COMPILER_VERSION}")
built_with_header(cuBLAS ${CUBLASLT_INCLUDE_DIR}/cublas_api.h CUBLAS_VER)
built_with_header(NCCL ${NCCL_INCLUDE_DIR}/nccl.h NCCL)

file(GLOB sources CONFIGURE_DEPENDS *.cpp *.cu)
add_library(preftune_cuda MODULE ${sources})
preftune_cuda_module(preftune_cuda ${PROJECT_BINARY_DIR})
set_target_properties(preftune_cuda PROPERTIES CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED ON CUDA_RUNTIME_LIBRARY None)
target_link_libraries(preftune_cuda PRIVATE
  preftune::backend cuda_headers CUDA::cudart_static CUDA::cublasLt ${NCCL_LIBRARY} ${CMAKE_DL_LIBS})
target_compile_options(preftune_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>")
if(PREFTUNE_WERROR)
  target_compile_options(preftune_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings>")
endif()
install(TARGETS preftune_cuda LIBRARY DESTINATION lib/preftune)
