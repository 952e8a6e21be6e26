preftune_test(objectives preftune::objectives nlohmann_json::nlohmann_json)
