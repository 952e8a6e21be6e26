preftune_test(optim preftune::optim)
