find_package(nlohmann_json REQUIRED GLOBAL)
find_package(ZLIB REQUIRED GLOBAL)
find_package(yaml-cpp REQUIRED GLOBAL)
preftune_built_with(yaml-cpp "${yaml-cpp_VERSION}")
if(NOT TARGET yaml-cpp::yaml-cpp) # Before 0.8 the target has no namespace.
  add_library(yaml-cpp::yaml-cpp ALIAS yaml-cpp)
endif()
find_path(ZSTD_INCLUDE_DIR zstd.h REQUIRED)
find_library(ZSTD_LIBRARY zstd REQUIRED)
# The C library has iconv, but where GNU libiconv is installed, its header comes first.
find_library(ICONV_LIBRARY iconv)
preftune_library(data
  PUBLIC preftune::backend preftune::text preftune::checkpoint nlohmann_json::nlohmann_json
  PRIVATE ZLIB::ZLIB ${ZSTD_LIBRARY} yaml-cpp::yaml-cpp ${CMAKE_DL_LIBS})
if(ICONV_LIBRARY)
  target_link_libraries(preftune_data PRIVATE ${ICONV_LIBRARY})
endif()
target_include_directories(preftune_data SYSTEM PRIVATE ${ZSTD_INCLUDE_DIR})

# -DCMAKE_DISABLE_FIND_PACKAGE_Parquet=ON leaves the module out.
find_package(Parquet CONFIG QUIET)
if(NOT Parquet_FOUND OR Parquet_VERSION VERSION_LESS 21)
  message(STATUS "Parquet and Arrow files will be refused: they need Apache Arrow 21 or later, with Parquet")
  return()
endif()
preftune_built_with(Arrow "${Parquet_VERSION}")
add_library(preftune_arrow MODULE files/arrow_module_main.cpp)
target_include_directories(preftune_arrow PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(preftune_arrow PRIVATE Parquet::parquet_shared Arrow::arrow_shared)
set_target_properties(preftune_arrow PROPERTIES
  PREFIX "" OUTPUT_NAME arrow LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/preftune CXX_VISIBILITY_PRESET hidden)
install(TARGETS preftune_arrow LIBRARY DESTINATION lib/preftune)
add_dependencies(preftune_data preftune_arrow)
if(PREFTUNE_TESTS) # These folders have programs of their own, which look beside themselves.
  foreach(folder tests emulated)
    file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/${folder}/lib/preftune)
    file(CREATE_LINK ../../../lib/preftune/arrow.so ${PROJECT_BINARY_DIR}/${folder}/lib/preftune/arrow.so SYMBOLIC)
  endforeach()
endif()
