preftune_library(output PUBLIC preftune::datasets preftune::merge PRIVATE preftune::cpu)
