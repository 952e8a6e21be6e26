preftune_library(backend PUBLIC preftune::tensor PRIVATE ${CMAKE_DL_LIBS})
