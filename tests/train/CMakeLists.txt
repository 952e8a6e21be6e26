preftune_test(train preftune::app)
