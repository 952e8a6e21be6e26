preftune_test(io preftune::io)
