preftune_library(nn PUBLIC preftune::params preftune::data preftune::spec)
