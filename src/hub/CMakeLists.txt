find_package(CURL REQUIRED GLOBAL)
preftune_library(hub PUBLIC preftune::io PRIVATE preftune::text CURL::libcurl)
