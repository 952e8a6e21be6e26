preftune_test(params preftune::params)
