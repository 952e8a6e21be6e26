preftune_library(hf PUBLIC preftune::tensor preftune::text preftune::hub PRIVATE Threads::Threads)
