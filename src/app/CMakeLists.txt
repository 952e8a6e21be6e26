find_package(Boost REQUIRED CONFIG COMPONENTS program_options GLOBAL)
preftune_library(app PUBLIC preftune::train preftune::generate
  PRIVATE preftune::doctor Boost::program_options yaml-cpp::yaml-cpp APART dialects
  FOR_MERGE command_line data_options entry help objective_options online_options option_paths option_table option_value
            options read_settings run_options sampling_options source_options template_variables yaml_text
            yaml_value)

add_executable(preftune preftune_main.cpp)
target_link_libraries(preftune PRIVATE preftune::app preftune::version)
target_link_options(preftune PRIVATE LINKER:--build-id) # The ranks compare it.
add_executable(preftune-merge merge_main.cpp)
target_link_libraries(preftune-merge PRIVATE preftune::app preftune::version)
# The merge tool starts without MPI and oneDNN, which it does not call.
target_link_options(preftune-merge PRIVATE LINKER:--as-needed)
install(TARGETS preftune preftune-merge DESTINATION bin)
