preftune_library(train PUBLIC preftune::report)
