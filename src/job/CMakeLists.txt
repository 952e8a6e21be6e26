preftune_library(job PUBLIC preftune::load preftune::generate preftune::objectives preftune::optim)
