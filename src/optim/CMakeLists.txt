preftune_library(optim PUBLIC preftune::params)
