preftune_library(objectives PUBLIC preftune::data)
