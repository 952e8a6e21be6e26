preftune_test(layers preftune::layers preftune::cpu)
