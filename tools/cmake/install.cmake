# What is installed beside the programs and the modules, and the packages. Each part finds the others by a relative
# path, so the prefix can be moved, and bin, lib and share keep those names everywhere.
set(share share/preftune)

# In the repository's layout, so that the recipes' paths, the jobs' paths and the manual's links hold.
install(FILES README.md DESTINATION ${share})
install(DIRECTORY bridge docs inputs jobs DESTINATION ${share} USE_SOURCE_PERMISSIONS PATTERN __pycache__ EXCLUDE)
install(DIRECTORY tools/lib/studies DESTINATION ${share}/tools/lib PATTERN __pycache__ EXCLUDE)
# The programs of a build tree find the Python bridge as installed ones do.
foreach(prefix ${PROJECT_BINARY_DIR} ${PROJECT_BINARY_DIR}/emulated)
  file(MAKE_DIRECTORY ${prefix}/${share})
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/bridge ${prefix}/${share}/bridge SYMBOLIC)
endforeach()
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/packaging)
foreach(tool report scale)
  set(link ${PROJECT_BINARY_DIR}/packaging/preftune-${tool})
  file(CREATE_LINK ../${share}/tools/${tool} ${link} SYMBOLIC)
  install(PROGRAMS tools/${tool} DESTINATION ${share}/tools)
  install(FILES ${link} DESTINATION bin)
endforeach()
foreach(program preftune preftune-merge)
  install(FILES tools/packaging/completion.bash DESTINATION share/bash-completion/completions RENAME ${program})
endforeach()

# Only the launcher of the MPI that was linked can start the ranks.
cmake_path(GET MPIEXEC_EXECUTABLE PARENT_PATH mpi_bin)
if(mpi_bin MATCHES "^(/usr)?/bin$")
  set(mpi_bin "")
endif()
configure_file(tools/packaging/env.sh.in packaging/env.sh @ONLY)
configure_file(tools/packaging/modulefile.in packaging/modulefile @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/packaging/env.sh tools/lib/mpi-settings.sh DESTINATION ${share})
install(FILES ${PROJECT_BINARY_DIR}/packaging/modulefile DESTINATION share/modulefiles/preftune RENAME ${PROJECT_VERSION})

set(CPACK_GENERATOR TGZ)
set(CPACK_SOURCE_GENERATOR "") # That is `git archive`, which records the commit.
set(CPACK_PACKAGE_FILE_NAME preftune-${PROJECT_VERSION}-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_CONTACT preftune CACHE STRING "Whom a Debian package names as its maintainer")
set(CPACK_PACKAGE_DESCRIPTION "SFT, ORPO, DPO, KTO, reward models, PPO and GRPO, on GPUs or CPUs, under MPI.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "bash-completion, ca-certificates, procps, python3")
if(MPI_C_LIB_NAMES MATCHES mpich)
  set(CPACK_DEBIAN_PACKAGE_DEPENDS mpich)
else()
  set(CPACK_DEBIAN_PACKAGE_DEPENDS openmpi-bin)
endif()
include(CPack)
