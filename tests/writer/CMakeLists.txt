preftune_test(writer preftune::checkpoint)
