preftune_test(backend preftune::cpu)
