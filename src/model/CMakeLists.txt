preftune_library(model PUBLIC preftune::nn)
