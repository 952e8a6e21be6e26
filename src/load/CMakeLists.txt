preftune_library(load PUBLIC preftune::model preftune::runtime PRIVATE preftune::checkpoint)
