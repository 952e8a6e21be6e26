find_package(HDF5 1.10.7 REQUIRED COMPONENTS C GLOBAL)
find_package(CURL REQUIRED GLOBAL)
find_package(OpenSSL REQUIRED COMPONENTS Crypto GLOBAL)
find_package(nlohmann_json REQUIRED GLOBAL)
find_package(Threads REQUIRED GLOBAL)
preftune_library(io
  PUBLIC preftune::tensor preftune::text
  PRIVATE HDF5::HDF5 CURL::libcurl OpenSSL::Crypto nlohmann_json::nlohmann_json Threads::Threads)
