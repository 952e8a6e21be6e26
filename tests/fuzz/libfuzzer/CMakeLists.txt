# A project of its own, which tools/fuzz builds with Clang: the parsers alone, instrumented, and one program a target.
cmake_minimum_required(VERSION 3.25)
project(preftune_fuzz LANGUAGES CXX)

cmake_path(SET root NORMALIZE ${CMAKE_CURRENT_SOURCE_DIR}/../../..)
include(${root}/tools/cmake/settings.cmake)
include(${root}/tools/cmake/library.cmake)
include_directories(${root}/src ${root}/tests)

add_library(mutator OBJECT mutator.cpp) # Not instrumented, since it comes before the options.

set(sanitizers -fsanitize=fuzzer,address,undefined)
add_compile_options(${sanitizers} -fno-sanitize-recover=all -fno-omit-frame-pointer -O1 -gline-tables-only
  -D_GLIBCXX_ASSERTIONS -fsanitize-coverage-ignorelist=${CMAKE_CURRENT_SOURCE_DIR}/unguided.txt)
add_link_options(${sanitizers})

foreach(folder base tensor text)
  add_subdirectory(${root}/src/${folder} ${folder})
endforeach()

# Only what reads weights and manifests: the rest needs HDF5 and libcurl, and takes long to build.
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
set(readers io/digest io/file checkpoint/manifest hf/bitsandbytes hf/fp8 hf/model_weights hf/pickle hf/safetensors
  hf/stored_tensor hf/torch_file hf/weight_map hf/zip_archive)
list(TRANSFORM readers REPLACE .+ ${root}/src/\\0.cpp)
add_library(readers STATIC ${readers} ${root}/src/text/json_input.cpp ../manifest_target.cpp ../weights_targets.cpp)
target_link_libraries(readers PUBLIC preftune::tensor nlohmann_json::nlohmann_json OpenSSL::Crypto)

function(fuzzer name)
  add_executable(${name} entry.cpp)
  target_compile_definitions(${name} PRIVATE PREFTUNE_FUZZ_TARGET=run_${name})
  target_link_libraries(${name} PRIVATE ${ARGN})
endfunction()

add_library(text_targets STATIC ../template_target.cpp ../tokenizer_target.cpp)
target_link_libraries(text_targets PUBLIC preftune::text)

fuzzer(template text_targets mutator)
fuzzer(tokenizer text_targets mutator)
fuzzer(safetensors readers mutator)
fuzzer(torch readers)
fuzzer(manifest readers mutator)
