find_package(fmt REQUIRED GLOBAL)
preftune_library(base PUBLIC fmt::fmt)
