preftune_test(model preftune::model)
