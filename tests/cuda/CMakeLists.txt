# Both programs load the module that PREFTUNE_CUDA_MODULE names, or else the emulated one. So they also test a real GPU.
if(NOT TARGET cuda_headers)
  return()
endif()
find_package(MPI REQUIRED COMPONENTS C)

add_library(loaded_module STATIC loaded_module.cpp)
target_include_directories(loaded_module PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(loaded_module PUBLIC preftune::backend)
target_compile_definitions(loaded_module PRIVATE PREFTUNE_EMULATED_MODULE="$<TARGET_FILE:cuda_emulated>")
add_dependencies(loaded_module cuda_emulated)

preftune_test(cuda loaded_module operation_cases preftune::cpu)

# add_variant(NAME SETTING) runs the table of cases again, in another emulated setting.
function(add_variant name setting)
  add_test(NAME cuda_${name} COMMAND cuda_test --gtest_brief=1 --gtest_filter=*AgreesWithTheCpu*:*Describes*)
  set_tests_properties(cuda_${name} PROPERTIES ENVIRONMENT ${setting})
endfunction()
add_variant(reversed PREFTUNE_EMULATOR_ORDER=reversed)
add_variant(shuffled PREFTUNE_EMULATOR_ORDER=shuffled)
add_variant(sm_75 PREFTUNE_EMULATOR_SM=75)

if(TARGET preftune_cuda)
  add_test(NAME cuda_real_module COMMAND cuda_test --gtest_brief=1 --gtest_filter=Module.*)
  set_tests_properties(cuda_real_module PROPERTIES ENVIRONMENT PREFTUNE_CUDA_MODULE=$<TARGET_FILE:preftune_cuda>)
endif()

add_executable(cuda_ranks_test ranks_main.cpp)
target_link_libraries(cuda_ranks_test PRIVATE loaded_module MPI::MPI_C GTest::gmock)
target_compile_definitions(cuda_ranks_test PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
target_compile_options(cuda_ranks_test PRIVATE -O0)
add_test(NAME cuda_one_rank COMMAND cuda_ranks_test --gtest_brief=1)
add_test(NAME cuda_three_ranks COMMAND ${MPIEXEC_EXECUTABLE} -n 3 $<TARGET_FILE:cuda_ranks_test> --gtest_brief=1)
set(open_mpi OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader
  OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe)
set_tests_properties(cuda_one_rank cuda_three_ranks PROPERTIES ENVIRONMENT "${open_mpi}" TIMEOUT 120)
