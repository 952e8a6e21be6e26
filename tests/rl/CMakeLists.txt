preftune_test(rl preftune::rl)
