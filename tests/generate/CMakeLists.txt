preftune_test(generate preftune::generate preftune::cpu)
