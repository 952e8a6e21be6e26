preftune_test(plan preftune::app)
