# `cudnn_library` implements cudnn.h for the module and for tests/cudnn. PREFTUNE_HAS_CUDNN tells whether it can load
# cuDNN, or only says that it cannot. tools/setup gets whatever CUDNN_* entry is not found.

function(is_suitable_cudnn result folder)
  version_in_header(version ${folder}/cudnn_version.h CUDNN)
  if(version VERSION_LESS 9.19 OR version VERSION_GREATER_EQUAL 10)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

function(is_suitable_cudnn_frontend result folder)
  version_in_header(version ${folder}/cudnn_frontend_version.h CUDNN_FRONTEND)
  if(version VERSION_LESS 1.35)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

# dlopen searches its caller's run path.
function(use_cudnn_at_run_time target)
  cmake_path(GET CUDNN_LIBRARY PARENT_PATH folder)
  if(NOT folder MATCHES "^(/usr)?/lib")
    set_property(TARGET ${target} APPEND PROPERTY BUILD_RPATH ${folder})
    set_property(TARGET ${target} APPEND PROPERTY INSTALL_RPATH ${folder})
  endif()
endfunction()

# From its wheel or its repository. The build tree has them too, for tools/gpu-check's bundle.
function(install_cudnn_frontend_licences)
  cmake_path(GET CUDNN_FRONTEND_INCLUDE_DIR PARENT_PATH root)
  file(GLOB licences ${root}/nvidia_cudnn_frontend-*/licenses/* ${root}/LICENSE*.txt ${root}/NOTICE)
  set(folder share/preftune/licenses/cudnn-frontend)
  file(COPY ${licences} DESTINATION ${PROJECT_BINARY_DIR}/${folder})
  install(FILES ${licences} DESTINATION ${folder})
endfunction()

set(found FALSE)
if(PREFTUNE_CUDNN)
  find_path(CUDNN_INCLUDE_DIR cudnn.h VALIDATOR is_suitable_cudnn
    HINTS ${CUDNN_ROOT} ENV CUDNN_ROOT ${CUDAToolkit_INCLUDE_DIRS} PATH_SUFFIXES include)
  find_library(CUDNN_LIBRARY libcudnn.so.9
    HINTS ${CUDNN_ROOT} ENV CUDNN_ROOT ${CUDNN_INCLUDE_DIR}/.. ${CUDAToolkit_LIBRARY_DIR} PATH_SUFFIXES lib lib64)
  # The frontend includes nvrtc.h, which a toolkit may lack. NVIDIA's wheels put it beside cuDNN's folder.
  find_path(CUDNN_NVRTC_INCLUDE_DIR nvrtc.h HINTS ${CUDAToolkit_INCLUDE_DIRS}
    ${CUDNN_INCLUDE_DIR}/../../cu${CUDAToolkit_VERSION_MAJOR}/include ${CUDNN_INCLUDE_DIR}/../../cuda_nvrtc/include)
  find_path(CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend.h VALIDATOR is_suitable_cudnn_frontend
    HINTS ${CUDNN_FRONTEND_ROOT} ENV CUDNN_FRONTEND_ROOT PATH_SUFFIXES include)
  if(NOT CUDNN_INCLUDE_DIR OR NOT CUDNN_LIBRARY OR NOT CUDNN_NVRTC_INCLUDE_DIR)
    message(STATUS "cuDNN is left out: 9.19 or later, with NVRTC's header, was not found. Set CUDNN_ROOT.")
  elseif(NOT CUDNN_FRONTEND_INCLUDE_DIR)
    message(STATUS "cuDNN is left out: cudnn-frontend 1.35 or later was not found. Set CUDNN_FRONTEND_ROOT.")
  else()
    set(found TRUE)
  endif()
endif()
set(PREFTUNE_HAS_CUDNN ${found} CACHE INTERNAL "")

add_library(cudnn_library STATIC EXCLUDE_FROM_ALL cudnn_library.cpp)
target_link_libraries(cudnn_library PUBLIC cuda_headers preftune::tensor PRIVATE ${CMAKE_DL_LIBS})
if(NOT PREFTUNE_HAS_CUDNN)
  return()
endif()

target_sources(cudnn_library PRIVATE cudnn_library_graph.cpp)
# In this order, cuDNN's headers hide a toolkit's older ones, and the toolkit's hide the others beside nvrtc.h.
target_include_directories(cudnn_library SYSTEM PRIVATE
  ${CUDNN_INCLUDE_DIR} ${CUDNN_FRONTEND_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS} ${CUDNN_NVRTC_INCLUDE_DIR})
target_compile_definitions(cudnn_library PRIVATE PREFTUNE_HAS_CUDNN
  NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING NV_CUDNN_FRONTEND_DISABLE_LOGGING CUDNN_FRONTEND_SKIP_JSON_LIB)
# The frontend is large, and its speed does not matter.
target_compile_options(cudnn_library PRIVATE -Os -g0 -fvisibility=hidden -ffunction-sections -fdata-sections)
target_link_options(cudnn_library INTERFACE LINKER:--gc-sections)
