preftune_library(merge PUBLIC preftune::checkpoint)
