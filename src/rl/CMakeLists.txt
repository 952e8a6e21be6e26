preftune_library(rl PUBLIC preftune::train)
