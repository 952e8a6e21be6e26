#include "doctor/host.h"

#include <fmt/ranges.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <memory>
#include <set>
#include <sstream>

#include "base/error.h"
#include "base/files.h"
#include "base/log.h"
#include "base/words.h"

namespace preftune::doctor {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kEnoughMemory = int64_t{1} << 30;

std::string word_in(const fs::path& file) {
  std::string word;
  std::ifstream(file) >> word;
  return word;
}

// PCI Express: extended capabilities are a list from byte 256, each headed by its kind (16 bits), a version (4) and the
// place of the next (12). ACS is kind 13. Bits 2 and 3 of its control word send peer traffic up to the processor.
bool redirects_peer_traffic(const fs::path& bridge) {
  std::array<uint32_t, 1025> words{};
  std::ifstream(bridge / "config").read(reinterpret_cast<char*>(words.data()), 4096);
  for (uint32_t at = 64, steps = 0; at >= 64 && steps < words.size(); at = words.at(at) >> 22, ++steps) {
    if ((words.at(at) & 0xffff) == 13) return (words.at(at + 1) >> 16 & 0b1100) != 0;
  }
  return false;
}

// A list of prefixes. "^" before it inverts it, and "=" makes them whole names.
bool selects(std::string_view setting, const std::string& interface) {
  const bool inverted = setting.starts_with('^');
  setting.remove_prefix(inverted ? 1 : 0);
  const bool exact = setting.starts_with('=');
  std::istringstream list(std::string(setting.substr(exact ? 1 : 0)));
  for (std::string name; std::getline(list, name, ',');) {
    name = name.substr(0, name.find(':'));  // A port may follow.
    if (exact ? interface == name : interface.starts_with(name)) return !inverted;
  }
  return inverted;
}

struct Pitfall {
  const char* variable;
  const char* effect;
};

// Each is off when it is 0.
constexpr std::array kPitfalls{
    Pitfall{"NCCL_COMM_BLOCKING", "keeps NCCL's errors from being seen, and its calls from being aborted"},
    Pitfall{"CUDA_LAUNCH_BLOCKING", "is slow, and can deadlock collectives"},
    Pitfall{"NCCL_P2P_DISABLE", "sends the traffic between a node's GPUs through the host"},
    Pitfall{"NCCL_SHM_DISABLE", "sends the traffic between GPUs without peer access through the network"},
    Pitfall{"NCCL_IB_DISABLE", "sends the traffic between nodes over TCP"},
};

}  // namespace

Variables gpu_variables() {
  Variables variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    const std::string name = text.substr(0, text.find('='));
    if (name.starts_with("NCCL_") || name == "CUDA_VISIBLE_DEVICES" || name == "CUDA_DEVICE_ORDER" ||
        name == "CUDA_LAUNCH_BLOCKING") {
      variables[name] = text.substr(std::min(name.size() + 1, text.size()));
    }
  }
  return variables;
}

std::vector<std::string> network_interfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) throw Error("the network interfaces cannot be listed ({}).", last_system_error());
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  std::set<std::string> names;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    const int family = entry->ifa_addr == nullptr ? AF_UNSPEC : entry->ifa_addr->sa_family;
    if ((family == AF_INET || family == AF_INET6) && (entry->ifa_flags & (IFF_UP | IFF_LOOPBACK)) == IFF_UP)
      names.insert(entry->ifa_name);
  }
  return {names.begin(), names.end()};
}

Findings inspect_memory_limits() {
  Findings findings;
  std::error_code absent;
  const fs::space_info shared = fs::space("/dev/shm", absent);
  if (absent || shared.available < kEnoughMemory) {
    findings.push_back(
        {Grade::kWarning,
         fmt::format(
             "/dev/shm has {} free, and NCCL and MPI may fail to start. Give it 1 GiB: in Docker, --shm-size=1g.",
             format_bytes(absent ? 0 : static_cast<int64_t>(shared.available)))});
  } else {
    findings.push_back({Grade::kFact, "/dev/shm holds " + format_bytes(static_cast<int64_t>(shared.capacity))});
  }
  rlimit locked{};
  require(getrlimit(RLIMIT_MEMLOCK, &locked) == 0, "a limit can be read");
  if (locked.rlim_cur == RLIM_INFINITY) {
    findings.push_back({Grade::kFact, "locked memory is unlimited"});
  } else {
    const bool needed = !fs::is_empty("/sys/class/infiniband", absent) && !absent;
    findings.push_back(
        {needed && locked.rlim_cur < kEnoughMemory ? Grade::kWarning : Grade::kFact,
         fmt::format(
             "locked memory is limited to {}. InfiniBand needs `ulimit -l unlimited`: in Docker, --ulimit memlock=-1.",
             format_bytes(static_cast<int64_t>(locked.rlim_cur)))});
  }
  return findings;
}

Findings inspect_pci(const fs::path& devices, int usable_gpus) {
  int gpus = 0;
  bool translated = false;
  bool hidden = false;
  std::set<std::string> redirecting;
  std::error_code absent;
  for (const fs::path& device : fs::directory_iterator(devices, absent)) {
    if (word_in(device / "vendor") != "0x10de" || !word_in(device / "class").starts_with("0x03")) continue;
    ++gpus;
    translated = translated || word_in(device / "iommu_group/type").starts_with("DMA");
    for (fs::path bridge = fs::canonical(device).parent_path(); fs::exists(bridge / "config");
         bridge = bridge.parent_path()) {
      // Users other than root can read only the first 64 bytes.
      hidden = hidden || !std::ifstream(bridge / "config").ignore(65).good();
      if (redirects_peer_traffic(bridge)) redirecting.insert(bridge.filename());
    }
  }
  Findings findings;
  if (gpus > 0 && usable_gpus == 0) {
    findings.push_back(
        {Grade::kWarning,
         fmt::format(
             "the PCI bus has {}, but none can be used. See whether nvidia-smi works; in Docker, add --gpus all.",
             counted(gpus, "NVIDIA GPU"))});
  }
  if (gpus < 2) return findings;
  constexpr const char* kRemedy =
      "If NCCL hangs or is slow inside a node, try NCCL_P2P_DISABLE=1, and ask the administrator";
  if (translated)
    findings.push_back(
        {Grade::kWarning, fmt::format("an IOMMU translates the GPUs' addresses. {} for iommu=pt.", kRemedy)});
  if (!redirecting.empty()) {
    findings.push_back({Grade::kWarning, fmt::format("PCI ACS redirects the GPUs' traffic at {}. {} to turn it off.",
                                                     fmt::join(redirecting, ", "), kRemedy)});
  }
  if (hidden)
    findings.push_back({Grade::kFact, "only root can see whether PCI ACS is on: sudo lspci -vvv | grep ACSCtl"});
  return findings;
}

Findings inspect_network(std::span<const std::string> interfaces, const Variables& variables, int nodes) {
  const std::string names = interfaces.empty() ? "none" : fmt::format("{}", fmt::join(interfaces, ", "));
  Findings findings{{Grade::kFact, "network interfaces: " + names}};
  const auto setting = variables.find("NCCL_SOCKET_IFNAME");
  if (setting == variables.end()) {
    if (nodes > 1 && interfaces.size() > 1) {
      findings.push_back({Grade::kWarning,
                          "NCCL may pick an interface that does not reach the other nodes, and hang as it starts. Name "
                          "one in NCCL_SOCKET_IFNAME."});
    }
  } else if (std::ranges::none_of(interfaces,
                                  [&](const std::string& name) { return selects(setting->second, name); }) &&
             (nodes > 1 || !selects(setting->second, "lo"))) {
    findings.push_back({Grade::kFailure, fmt::format("NCCL_SOCKET_IFNAME is \"{}\", which selects none of the "
                                                     "interfaces ({}). Name one that reaches the other nodes.",
                                                     setting->second, names)});
  }
  return findings;
}

Findings inspect_variables(const Variables& variables) {
  Findings findings;
  for (const auto& [name, value] : variables) {
    const auto* pitfall = std::ranges::find(kPitfalls, name, &Pitfall::variable);
    if (pitfall == kPitfalls.end() || value.empty() || value == "0") {
      findings.push_back({Grade::kFact, name + "=" + value});
    } else {
      findings.push_back(
          {Grade::kWarning, fmt::format("{}={} {}. Unset it unless it cures a fault.", name, value, pitfall->effect)});
    }
  }
  return findings;
}

}  // namespace preftune::doctor
