// The rules by which the watchdog and the doctor judge what they see.
#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <fstream>
#include <future>
#include <thread>

#include "doctor/host.h"
#include "parallel/deadline.h"
#include "parallel/hosts.h"
#include "parallel/pulse.h"
#include "parallel/verdict.h"
#include "support/scratch_folder.h"

namespace preftune::doctor {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using testing::Not;
using enum parallel::Activity;

const std::vector<std::string> kHosts{"a", "a", "b"};

std::string hang(const std::vector<parallel::RankReport>& reports) {
  return parallel::find_hang(reports, 3, kHosts, 60).value_or("");
}

parallel::RankReport meeting(int rank, double seconds) {
  return {rank, kMeeting, seconds, "a barrier", "saving checkpoint-40"};
}

TEST(Verdict, WorkMayTakeAnyTimeWhileTheOthersWaitForIt) {
  EXPECT_EQ(hang({meeting(0, 9000), meeting(1, 9000), {2, kWorking}}), "");
  EXPECT_EQ(hang({meeting(0, 9000), meeting(1, 9000), {2, kBlocked, 59}}), "");
  EXPECT_EQ(hang({meeting(0, 9000), meeting(1, 9000), meeting(2, 1)}), "");
}

TEST(Verdict, AFlushHasTenTimeouts) {
  EXPECT_EQ(hang({meeting(0, 599), meeting(1, 599), {2, kFlushing, 599, "flushing x"}}), "");
  EXPECT_THAT(
      hang({meeting(0, 600), {1, kWorking}, {2, kFlushing, 600, "flushing x"}}),
      HasSubstr(
          "rank 0 waited 600 s in a barrier (saving checkpoint-40). Not arrived: rank 2 on b, stuck flushing x. "));
}

TEST(Verdict, ACollectiveHasOneTimeoutEvenIfTheAbsentRankIsBusy) {
  EXPECT_THAT(hang({{0, kCollective, 60, "a sum"}, {1, kCollective, 58, "a sum"}, {2, kWorking, 0, "", "step 7"}}),
              HasSubstr("ranks 0, 1 waited 60 s in a sum. Not arrived: rank 2 on b, still working (step 7). "));
}

TEST(Verdict, ASilentRankIsNamedWhateverItSaidLast) {
  EXPECT_THAT(hang({meeting(0, 70), {1, kMeeting, 5, "a barrier", "", 60}, {2, kWorking, 0, "", "", 57}}),
              HasSubstr("Not arrived: rank 1 on a and rank 2 on b, no sign of life"));
  EXPECT_EQ(hang({meeting(0, 1), meeting(1, 1), {2, kLeft, 0, "", "", 600}}), "");
}

TEST(Verdict, ARankThatSkipsACollectiveIsNamedWithWhereItWaits) {
  EXPECT_THAT(
      hang({{0, kCollective, 60, "a sum"}, meeting(1, 90), {2, kCollective, 60, "a sum"}}),
      HasSubstr(
          "ranks 0, 2 waited 60 s in a sum. Not arrived: rank 1 on a, waiting in a barrier (saving checkpoint-40)"));
}

TEST(Verdict, OnlyOneWhoHearsAllRanksCanTellThatAllWait) {
  EXPECT_THAT(hang({meeting(0, 60), meeting(1, 60), meeting(2, 60)}), HasSubstr("suspect the network"));
  EXPECT_EQ(hang({meeting(0, 60), meeting(2, 60)}), "");
}

TEST(Hosts, RanksAreNamedInRuns) {
  EXPECT_EQ(parallel::name_ranks(std::array{0, 1, 2, 3, 6, 8, 9}, {}), "ranks 0-3, 6, 8, 9");
}

TEST(DeadlineDeathTest, EndsAProcessThatNeverReturns) {
  const auto hang_for_ever = [] {
    const parallel::Deadline deadline(0.1, "too late", 7);
    for (;;) pause();
  };
  EXPECT_EXIT(hang_for_ever(), testing::ExitedWithCode(7), "error: too late");
}

// Takes this thread's pulse while it waits for another that runs `work`, until a reading is dead or enough are alive.
// `release` must make the work end.
parallel::Pulse::Reading pulse_during(const std::function<void()>& work, const std::function<void()>& release,
                                      int readings) {
  parallel::Pulse pulse;
  parallel::Pulse::Reading reading;
  const std::jthread watcher([&] {
    for (int i = 0; i < readings && (reading.alive || i < 4); ++i) {
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
      reading = pulse.take();
    }
    release();
  });
  std::jthread(work).join();
  return reading;
}

TEST(Pulse, AThreadThatWaitsForAStuckOneIsStuck) {
  const ScratchFolder folder;
  const fs::path fifo = folder.path() / "fifo";
  ASSERT_EQ(mkfifo(fifo.c_str(), 0600), 0);
  const parallel::Pulse::Reading reading =
      pulse_during([&] { std::ifstream{fifo}; }, [&] { std::ofstream{fifo}; }, 400);
  EXPECT_FALSE(reading.alive);
  EXPECT_EQ(reading.blocked_in, "opening " + fifo.string());
}

TEST(Pulse, AThreadThatWaitsForASleepingOneIsAlive) {
  std::atomic<bool> released = false;
  const auto retry = [&] {
    while (!released) std::this_thread::sleep_for(std::chrono::milliseconds(400));
  };
  EXPECT_TRUE(pulse_during(retry, [&] { released = true; }, 6).alive);
}

std::string faults_in(const Findings& findings) {
  std::string text;
  for (const Finding& finding : findings) text += finding.grade == Grade::kFact ? "" : finding.text;
  return text;
}

// Two GPUs behind a bridge, whose second extended capability is ACS.
std::string pci_faults(const char* iommu, uint32_t acs_control, int usable_gpus = 2) {
  const ScratchFolder folder;
  const fs::path& root = folder.path();
  fs::create_directory(root / "devices");
  for (const char* name : {"gpu0", "gpu1"}) {
    const fs::path gpu = root / "0000:17:00.0" / name;
    fs::create_directories(gpu / "iommu_group");
    fs::create_directory_symlink(gpu, root / "devices" / name);
    std::ofstream(gpu / "vendor") << "0x10de\n";
    std::ofstream(gpu / "class") << "0x030200\n";
    std::ofstream(gpu / "iommu_group/type") << iommu;
  }
  std::array<uint32_t, 1024> config{};
  config[0x100 / 4] = 0x14810001;
  config[0x148 / 4] = 0x0001000d;
  config[0x14c / 4] = acs_control << 16 | 0x5f;
  std::ofstream(root / "0000:17:00.0/config").write(reinterpret_cast<const char*>(config.data()), sizeof config);
  return faults_in(inspect_pci(root / "devices", usable_gpus));
}

TEST(Host, FindsAnIommuAcsAndUnusableGpus) {
  EXPECT_EQ(pci_faults("identity", 0), "");
  EXPECT_THAT(pci_faults("DMA-FQ", 0), AllOf(HasSubstr("IOMMU"), Not(HasSubstr("ACS"))));
  EXPECT_THAT(pci_faults("identity", 0x1d), HasSubstr("ACS redirects the GPUs' traffic at 0000:17:00.0"));
  EXPECT_THAT(pci_faults("identity", 0, 0), HasSubstr("2 NVIDIA GPUs, but none can be used"));
}

TEST(Host, ReadsTheChoiceOfInterfacesAsNcclDoes) {
  const std::vector<std::string> interfaces{"eth0", "ib0"};
  const auto faults = [&](const char* setting) {
    return faults_in(inspect_network(interfaces, {{"NCCL_SOCKET_IFNAME", setting}}, 2));
  };
  for (const char* good : {"ib", "=eth0", "^eth", "en,ib", "^=ib"}) EXPECT_EQ(faults(good), "") << good;
  for (const char* bad : {"en", "=eth", "^eth,ib", "lo"}) EXPECT_THAT(faults(bad), HasSubstr("selects none")) << bad;
  EXPECT_THAT(faults_in(inspect_network(interfaces, {}, 2)), HasSubstr("NCCL_SOCKET_IFNAME"));
  EXPECT_EQ(faults_in(inspect_network(interfaces, {}, 1)), "");
}

}  // namespace
}  // namespace preftune::doctor
