find_package(MPI REQUIRED COMPONENTS C GLOBAL)
preftune_library(parallel PUBLIC preftune::backend MPI::MPI_C)
target_compile_definitions(preftune_parallel PUBLIC OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
