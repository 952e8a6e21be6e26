// What only the build knows. CMake writes the definition.
#pragma once

namespace preftune::version {

struct BuildFacts {
  const char* version;
  const char* commit;  // "-dirty" follows it if files had changed.
  const char* compiler;
  const char* cuda_architectures;
  const char* libraries;  // Those that cannot be asked at run time, each with its version.
};

extern const BuildFacts kBuild;

}  // namespace preftune::version
