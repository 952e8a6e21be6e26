preftune_test(output preftune::output)
