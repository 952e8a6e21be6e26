preftune_library(report PUBLIC preftune::output)
