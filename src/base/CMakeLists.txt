find_package(fmt REQUIRED GLOBAL)
preftune_built_with(fmt "${fmt_VERSION}")
preftune_library(base PUBLIC fmt::fmt)
