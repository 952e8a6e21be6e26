find_package(GTest REQUIRED)

# preftune_test(NAME lib...) makes the program build/tests/bin/NAME_test from this folder's *_test.cpp files, and the
# CTest entry NAME. Tests find their fixtures under PREFTUNE_SOURCE_DIR.
function(preftune_test name)
  file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
  add_executable(${name}_test ${sources})
  preftune_compile_in_batches(${name}_test)
  target_link_libraries(${name}_test PRIVATE ${ARGN} GTest::gmock GTest::gtest_main)
  target_include_directories(${name}_test PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_compile_definitions(${name}_test PRIVATE PREFTUNE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
  target_compile_options(${name}_test PRIVATE -O0) # Test bodies take longer to optimise than to run.
  add_test(NAME ${name} COMMAND ${name}_test --gtest_brief=1)
endfunction()

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/bin)
file(GLOB folders CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(folder IN LISTS folders)
  cmake_path(GET folder PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()

# A program finds its CUDA module beside itself, so copies next to the emulated module train on the emulator.
if(TARGET cuda_emulated)
  foreach(program preftune preftune-merge)
    set(copy ${PROJECT_BINARY_DIR}/emulated/bin/${program})
    add_custom_command(OUTPUT ${copy} COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:${program}> ${copy} DEPENDS ${program})
    list(APPEND copies ${copy})
  endforeach()
  add_custom_target(emulated_programs ALL DEPENDS ${copies})
  add_dependencies(emulated_programs cuda_emulated)
endif()
