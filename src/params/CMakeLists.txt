preftune_library(params PUBLIC preftune::parallel FOR_MERGE placement random_weights staging)
