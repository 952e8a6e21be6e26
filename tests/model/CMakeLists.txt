preftune_test(model preftune::model preftune::cpu)
