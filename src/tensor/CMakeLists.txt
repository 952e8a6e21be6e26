preftune_library(tensor PUBLIC preftune::base)
