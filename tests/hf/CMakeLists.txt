preftune_test(hf preftune::merge)
