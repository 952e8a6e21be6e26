find_package(nlohmann_json 3.11 REQUIRED GLOBAL)
preftune_built_with(nlohmann_json "${nlohmann_json_VERSION}")

# Debian ships no CMake package for either of these.
find_path(PCRE2_INCLUDE_DIR pcre2.h REQUIRED)
find_library(PCRE2_LIBRARY pcre2-8 REQUIRED)
find_path(UTF8PROC_INCLUDE_DIR utf8proc.h REQUIRED)
find_library(UTF8PROC_LIBRARY utf8proc REQUIRED)

preftune_library(text PUBLIC preftune::base nlohmann_json::nlohmann_json PRIVATE ${PCRE2_LIBRARY} ${UTF8PROC_LIBRARY}
  APART jinja)
target_include_directories(preftune_text SYSTEM PRIVATE ${PCRE2_INCLUDE_DIR} ${UTF8PROC_INCLUDE_DIR})
