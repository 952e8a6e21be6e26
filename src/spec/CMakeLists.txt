preftune_library(spec PUBLIC preftune::backend)
