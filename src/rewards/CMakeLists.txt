preftune_library(rewards PUBLIC preftune::data)
