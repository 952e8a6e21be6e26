preftune_test(runtime preftune::runtime)
