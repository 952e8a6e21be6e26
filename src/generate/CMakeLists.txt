preftune_library(generate PUBLIC preftune::model)
