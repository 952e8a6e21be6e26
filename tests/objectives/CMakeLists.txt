preftune_test(objectives preftune::objectives)
