find_package(nlohmann_json REQUIRED GLOBAL)
preftune_library(data PUBLIC preftune::backend preftune::text nlohmann_json::nlohmann_json)
