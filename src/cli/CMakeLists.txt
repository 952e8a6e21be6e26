find_package(Boost REQUIRED CONFIG COMPONENTS program_options GLOBAL)
preftune_library(cli PUBLIC preftune::objectives PRIVATE Boost::program_options yaml-cpp::yaml-cpp APART dialects)
