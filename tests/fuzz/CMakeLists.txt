preftune_test(fuzz preftune::checkpoint)
target_sources(fuzz_test PRIVATE manifest_target.cpp template_target.cpp tokenizer_target.cpp weights_targets.cpp)

# Only tools/fuzz links these. They are compiled here so that they keep up with the rest, and clang-tidy sees them.
add_library(fuzz_entry OBJECT libfuzzer/entry.cpp libfuzzer/mutator.cpp)
target_link_libraries(fuzz_entry PRIVATE preftune::base)
target_include_directories(fuzz_entry PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_compile_definitions(fuzz_entry PRIVATE PREFTUNE_FUZZ_TARGET=run_template)
target_compile_options(fuzz_entry PRIVATE -O0)
