preftune_test(generate preftune::generate preftune::cpu preftune::hf)

find_package(MPI REQUIRED COMPONENTS C)
add_test(NAME generate_three_ranks
  COMMAND ${MPIEXEC_EXECUTABLE} -n 3 $<TARGET_FILE:generate_test> --gtest_brief=1 --gtest_filter=*Lockstep*)
set(open_mpi OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1
  PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe)
set_tests_properties(generate_three_ranks PROPERTIES ENVIRONMENT "${open_mpi}" TIMEOUT 120)
