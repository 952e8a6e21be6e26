preftune_test(rewards preftune::rewards)
