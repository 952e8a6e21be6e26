preftune_library(plan PUBLIC preftune::rl)
