preftune_test(data preftune::data)
