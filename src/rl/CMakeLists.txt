preftune_library(rl PUBLIC preftune::data)
