preftune_library(rewards PUBLIC preftune::base PRIVATE nlohmann_json::nlohmann_json)
