preftune_test(checkpoint preftune::merge)
