# The libraries are asked for their versions at run time. What only the build knows is in build_facts.cpp, which is
# written anew when the commit changes. It includes next to nothing, and only the two programs link it.
find_package(Boost REQUIRED CONFIG COMPONENTS program_options GLOBAL)
preftune_built_with(Boost "${Boost_VERSION}")
preftune_library(version PUBLIC preftune::base APART version
  PRIVATE HDF5::HDF5 CURL::libcurl OpenSSL::Crypto ZLIB::ZLIB ${ZSTD_LIBRARY} ${PCRE2_LIBRARY} ${UTF8PROC_LIBRARY})
target_include_directories(preftune_version SYSTEM PRIVATE
  ${ZSTD_INCLUDE_DIR} ${PCRE2_INCLUDE_DIR} ${UTF8PROC_INCLUDE_DIR})

set(compiler "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}, ${CMAKE_BUILD_TYPE}")
if(PREFTUNE_SANITIZE)
  string(APPEND compiler ", sanitizers ${PREFTUNE_SANITIZE}")
endif()

set(architectures none)
get_property(libraries GLOBAL PROPERTY PREFTUNE_BUILT_WITH)
list(SORT libraries CASE INSENSITIVE)
list(JOIN libraries ", " libraries)
if(TARGET preftune_cuda)
  get_target_property(architectures preftune_cuda CUDA_ARCHITECTURES)
  list(TRANSFORM architectures REPLACE "^([0-9]+[a-z]?)$" "sm_\\1 compute_\\1")
  list(TRANSFORM architectures REPLACE "^(.*)-real$" "sm_\\1")
  list(TRANSFORM architectures REPLACE "^(.*)-virtual$" "compute_\\1")
  list(JOIN architectures " " architectures)
endif()

set(commit @commit@) # stamp_commit.cmake fills this in, at each build.
configure_file(build_facts.cpp.in build_facts.cpp.in @ONLY)
set(facts ${CMAKE_CURRENT_BINARY_DIR}/build_facts.cpp)
add_custom_target(preftune_commit BYPRODUCTS ${facts} COMMENT "Reading the commit"
  COMMAND ${CMAKE_COMMAND} -Dsource=${PROJECT_SOURCE_DIR} -Doutput=${facts}
          -P ${CMAKE_CURRENT_SOURCE_DIR}/stamp_commit.cmake VERBATIM)
target_sources(preftune_version PRIVATE ${facts})
