#include "cuda/nccl_defaults.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <string>

#include "base/files.h"
#include "support/scratch_folder.h"

namespace preftune::cuda {
namespace {

// NCCL_NVLS_ENABLE afterwards, given the user's file of settings and perhaps one variable.
std::string nvls_after(const std::string& settings, const char* variable = nullptr, const char* value = nullptr) {
  const ScratchFolder folder;
  write_file(folder.path() / "nccl.conf", settings);
  setenv("NCCL_CONF_FILE", (folder.path() / "nccl.conf").c_str(), 1);
  for (const char* name : {"NCCL_NVLS_ENABLE", "NCCL_ALGO"}) unsetenv(name);
  if (variable != nullptr) setenv(variable, value, 1);
  set_nccl_defaults();
  const char* result = std::getenv("NCCL_NVLS_ENABLE");
  return result == nullptr ? "unset" : result;
}

TEST(NcclDefaults, TurnNvlsOff) {
  EXPECT_EQ(nvls_after(""), "0");
  EXPECT_EQ(nvls_after("#NCCL_NVLS_ENABLE=1\nNCCL_DEBUG=WARN\n"), "0");
  EXPECT_EQ(nvls_after("", "NCCL_NVLS_ENABLE", ""), "0");
  EXPECT_EQ(nvls_after("", "NCCL_ALGO", "Ring,Tree"), "0");
}

TEST(NcclDefaults, LeaveTheUsersChoiceAlone) {
  EXPECT_EQ(nvls_after("", "NCCL_NVLS_ENABLE", "1"), "1");
  EXPECT_EQ(nvls_after("", "NCCL_ALGO", "allreduce:NVLS"), "unset");
  EXPECT_EQ(nvls_after("NCCL_DEBUG=WARN\nNCCL_NVLS_ENABLE=2\n"), "unset");
}

}  // namespace
}  // namespace preftune::cuda
