preftune_test(app preftune::app)
