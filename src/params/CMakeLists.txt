preftune_library(params PUBLIC preftune::parallel)
