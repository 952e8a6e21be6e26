#include "runtime/host_memory.h"

#include <gtest/gtest.h>

#include "support/scratch_folder.h"

namespace preftune::runtime {
namespace {

int64_t memory_on_host_with(std::initializer_list<std::pair<const char*, const char*>> files) {
  const ScratchFolder root;
  for (const auto& [name, text] : files) {
    std::filesystem::create_directories((root.path() / name).parent_path());
    root.write(name, text);
  }
  return host_memory_bytes(root.path());
}

TEST(HostMemory, KeepsToTheLimitOfAGroupAbove) {
  EXPECT_EQ(memory_on_host_with({{"proc/self/cgroup", "0::/job/step\n"},
                                 {"sys/fs/cgroup/job/memory.max", "4096\n"},
                                 {"sys/fs/cgroup/job/step/memory.max", "max\n"}}),
            4096);
}

TEST(HostMemory, KeepsToALimitOfTheFirstVersionOfControlGroups) {
  EXPECT_EQ(memory_on_host_with({{"proc/self/cgroup", "5:cpu,cpuacct:/other\n4:memory:/job/step\n0::/\n"},
                                 {"sys/fs/cgroup/memory/other/memory.limit_in_bytes", "1024\n"},
                                 {"sys/fs/cgroup/memory/job/memory.limit_in_bytes", "4096\n"},
                                 {"sys/fs/cgroup/memory/job/step/memory.limit_in_bytes", "9223372036854771712\n"}}),
            4096);
}

}  // namespace
}  // namespace preftune::runtime
