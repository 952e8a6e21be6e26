preftune_test(cases preftune::cases)
