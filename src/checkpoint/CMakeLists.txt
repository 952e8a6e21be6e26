find_package(HDF5 1.10.7 REQUIRED COMPONENTS C GLOBAL)
preftune_library(checkpoint PUBLIC preftune::hf PRIVATE HDF5::HDF5 Threads::Threads)
