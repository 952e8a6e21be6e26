preftune_test(text preftune::text)
