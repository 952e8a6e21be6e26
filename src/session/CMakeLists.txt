preftune_library(session PUBLIC preftune::plan)
