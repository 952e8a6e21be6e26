preftune_test(base preftune::base)
