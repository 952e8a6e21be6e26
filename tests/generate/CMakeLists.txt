preftune_test(generate preftune::generate)
