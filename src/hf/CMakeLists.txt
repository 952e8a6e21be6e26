preftune_library(hf PUBLIC preftune::spec preftune::text preftune::hub PRIVATE Threads::Threads)

# Each file families/NAME.cpp defines the function NAME(), and so a new family needs no entry in a list.
file(GLOB families CONFIGURE_DEPENDS families/*.cpp)
list(TRANSFORM families REPLACE "^.*/([^/]+)\\.cpp$" "PREFTUNE_FAMILY(\\1)")
list(JOIN families "\n" families)
file(CONFIGURE OUTPUT family_list.inc CONTENT "${families}\n")
target_include_directories(preftune_hf PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
