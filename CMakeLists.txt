cmake_minimum_required(VERSION 3.25)
project(preftune VERSION 0.1.0 DESCRIPTION "Preference tuning of language models" LANGUAGES C CXX)

option(PREFTUNE_TESTS "Build the tests and the emulated CUDA module" OFF)
option(PREFTUNE_WERROR "Treat compiler warnings as errors" OFF)
option(PREFTUNE_BATCHES "Compile several source files at a time" ON)
set(PREFTUNE_SANITIZE "" CACHE STRING "Sanitizers for the host code: address,undefined or thread")

include(tools/cmake/settings.cmake)
include(tools/cmake/library.cmake)

# A folder may link only to those before it in this list. Those before src/parallel need no MPI.
foreach(folder
    src/base src/tensor src/backend src/cpu cuda src/cases src/text src/io src/hub src/spec src/hf src/checkpoint
    src/merge src/data src/objectives src/cli src/version
    src/parallel src/params src/nn src/model src/optim src/generate src/runtime src/load
    src/job src/datasets src/output src/report src/train src/rl src/plan src/session src/doctor src/app)
  add_subdirectory(${folder})
endforeach()
include(tools/cmake/install.cmake)

if(PREFTUNE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
