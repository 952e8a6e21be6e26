preftune_library(runtime PUBLIC preftune::parallel PRIVATE preftune::cpu preftune::cases preftune::data preftune::hf)
