find_package(OpenSSL REQUIRED COMPONENTS Crypto GLOBAL)
find_package(Threads REQUIRED GLOBAL)
preftune_library(io PUBLIC preftune::base PRIVATE OpenSSL::Crypto nlohmann_json::nlohmann_json Threads::Threads)
