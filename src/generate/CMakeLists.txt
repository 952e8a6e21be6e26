preftune_library(generate PUBLIC preftune::model PRIVATE preftune::data)
