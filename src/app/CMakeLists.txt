preftune_library(app PUBLIC preftune::cli preftune::session PRIVATE preftune::doctor ${DNNL_LIBRARY})
target_include_directories(preftune_app SYSTEM PRIVATE ${DNNL_INCLUDE_DIR})

add_executable(preftune preftune_main.cpp)
target_link_libraries(preftune PRIVATE preftune::app preftune::version)
target_link_options(preftune PRIVATE LINKER:--build-id) # The ranks compare it.
# None of these libraries links MPI or oneDNN, so the merge tool runs where those are absent.
add_executable(preftune-merge merge_main.cpp)
target_link_libraries(preftune-merge PRIVATE preftune::cli preftune::merge preftune::version)
install(TARGETS preftune preftune-merge DESTINATION bin)
