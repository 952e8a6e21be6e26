preftune_test(nn preftune::nn preftune::cpu)
