preftune_library(load PUBLIC preftune::model preftune::runtime FOR_MERGE starting_weights)
