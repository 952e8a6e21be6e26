# Runs cuda/cudnn_library*.cpp against the real cuDNN, for GPUs that are only described. A host's own GPU is not used.
if(NOT TARGET cudnn_library OR NOT PREFTUNE_HAS_CUDNN)
  message(STATUS "cuDNN's plans are not tested: that needs cuDNN 9.19 and cudnn-frontend 1.35, or later")
  return()
endif()

# Once this is loaded, it answers every dlopen of libcuda.so.1.
add_library(empty_driver SHARED empty_driver.cpp)
set_target_properties(empty_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1)

add_library(deviceless_cudnn MODULE deviceless_cudnn.cpp)
target_include_directories(deviceless_cudnn PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_include_directories(deviceless_cudnn SYSTEM PRIVATE ${CUDNN_INCLUDE_DIR})
target_compile_definitions(deviceless_cudnn PRIVATE PREFTUNE_REAL_CUDNN="${CUDNN_LIBRARY}")
target_compile_options(deviceless_cudnn PRIVATE -O0)
target_link_libraries(deviceless_cudnn PRIVATE cuda_headers ${CMAKE_DL_LIBS})

preftune_test(cudnn cudnn_library ${CMAKE_DL_LIBS})
target_sources(cudnn_test PRIVATE ${PROJECT_SOURCE_DIR}/cuda/status.cpp)
target_compile_definitions(cudnn_test PRIVATE PREFTUNE_REAL_CUDNN="${CUDNN_LIBRARY}"
  PREFTUNE_EMPTY_DRIVER="$<TARGET_FILE:empty_driver>" PREFTUNE_DEVICELESS_CUDNN="$<TARGET_FILE:deviceless_cudnn>")
add_dependencies(cudnn_test empty_driver deviceless_cudnn)
