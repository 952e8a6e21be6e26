preftune_library(train PUBLIC preftune::load preftune::cpu preftune::merge preftune::optim preftune::objectives
  preftune::generate preftune::rl FOR_MERGE run_settings)
