find_package(nlohmann_json REQUIRED GLOBAL)
preftune_library(model PUBLIC preftune::nn PRIVATE nlohmann_json::nlohmann_json FOR_MERGE config families)
