preftune_library(layers PUBLIC preftune::params preftune::data)
