preftune_library(datasets PUBLIC preftune::job)
