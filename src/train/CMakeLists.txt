find_package(nlohmann_json REQUIRED GLOBAL)
preftune_library(train PUBLIC preftune::cpu preftune::io preftune::model preftune::optim preftune::objectives
  preftune::generate preftune::rewards PRIVATE preftune::cases FOR_MERGE layout run_settings starting_weights)
