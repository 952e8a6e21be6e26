# Compiles a target's files a few at a time, which takes a third as long, since they share their headers. So the private
# names of one folder's files must differ, unless APART names that folder.
# The linker takes a batch whole, so those that FOR_MERGE names are kept from the files that call MPI or oneDNN.
function(preftune_compile_in_batches target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "APART;FOR_MERGE")
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${PREFTUNE_BATCHES} UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME folder)
    cmake_path(GET source STEM name)
    if(name IN_LIST arg_FOR_MERGE)
      set(folder merge)
    endif()
    if(source MATCHES "\\.cpp$" AND NOT folder IN_LIST arg_APART)
      list(LENGTH seen_in_${folder} count)
      list(APPEND seen_in_${folder} ${source})
      math(EXPR batch "${count} / 8")
      set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder}_${batch})
    endif()
  endforeach()
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>")
endfunction()

# preftune_library(NAME [PUBLIC lib...] [PRIVATE lib...] [APART folder...] [FOR_MERGE file...]) makes `preftune::NAME`
# from the .cpp files of this folder. A name with `::` must exist already, so a dependency on a later folder fails at
# configure time.
function(preftune_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "PUBLIC;PRIVATE;APART;FOR_MERGE")
  foreach(library IN LISTS arg_PUBLIC arg_PRIVATE)
    if(library MATCHES "^preftune::" AND NOT TARGET ${library})
      message(FATAL_ERROR "src/${name} may not depend on ${library}, which comes after it")
    endif()
  endforeach()
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
  list(FILTER sources EXCLUDE REGEX "_main\\.cpp$")
  add_library(preftune_${name} STATIC ${sources})
  preftune_compile_in_batches(preftune_${name} APART ${arg_APART} FOR_MERGE ${arg_FOR_MERGE})
  add_library(preftune::${name} ALIAS preftune_${name})
  target_include_directories(preftune_${name} PUBLIC ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(preftune_${name} PUBLIC ${arg_PUBLIC} PRIVATE ${arg_PRIVATE})
endfunction()

# preftune_built_with(NAME VERSION) names in `--version` a library that the programs cannot ask at run time.
function(preftune_built_with name version)
  string(STRIP "${name} ${version}" entry)
  set_property(GLOBAL APPEND PROPERTY PREFTUNE_BUILT_WITH "${entry}")
endfunction()
