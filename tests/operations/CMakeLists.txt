# The table of cases has no need of GoogleTest, so that programs other than tests can use it.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "_main\\.cpp$")
add_library(operation_cases STATIC ${sources})
target_include_directories(operation_cases PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(operation_cases PUBLIC preftune::backend)
target_compile_options(operation_cases PRIVATE -O1 -ffp-contract=off)

add_executable(operation_benchmark operation_benchmark_main.cpp)
find_package(Boost CONFIG REQUIRED GLOBAL COMPONENTS program_options)
target_link_libraries(operation_benchmark PRIVATE operation_cases preftune::cpu Boost::program_options)
target_compile_options(operation_benchmark PRIVATE -O0)
