preftune_test(tensor preftune::tensor)
