preftune_library(doctor PUBLIC preftune::runtime PRIVATE preftune::cases preftune::cpu preftune::data)
