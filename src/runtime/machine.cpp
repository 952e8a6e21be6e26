#include "runtime/machine.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>
#include <set>
#include <utility>

namespace preftune::runtime {
namespace {

constexpr int64_t kMebibyte = int64_t{1} << 20;
constexpr int64_t kContextBytes = 768 * kMebibyte;
// NCCL's buffers grow with its channels, of which it opens many more over NVLink.
constexpr int64_t kGroupBytes = 256 * kMebibyte;
constexpr int64_t kNvlinkGroupBytes = 768 * kMebibyte;
constexpr double kSlowestNvlink = 5e10;

// The shares of a data sheet's rates that good kernels reach.
constexpr double kProductEfficiency = 0.65;
constexpr double kTrafficEfficiency = 0.75;

struct Card {
  std::string_view name;
  double gibibytes;          // As CUDA reports them.
  double teraflops_16_bits;  // Dense, with fp32 sums.
  double teraflops_fp32;
  double memory_rate;  // GB/s, as are the next two: each one way.
  double peer_rate;
  double bus_rate;
  double network_rate;  // A typical share for one GPU.
  int capability;
};

// The first match wins, so a variant stands before its plain name.
// clang-format off
constexpr std::array kCards{
    Card{"T4",         14.5,   65,   8,  320,   8, 16,  3, 75},
    Card{"L4",         22,    121,  30,  300,  16, 32,  3, 89},
    Card{"A10",        22,    125,  31,  600,  16, 32,  3, 86},
    Card{"A10G",       22,     70,  31,  600,  16, 32,  3, 86},
    Card{"RTX 3090",   23.5,   71,  36,  936,  12, 32,  1, 86},
    Card{"RTX 4090",   23.5,  165,  83, 1008,  12, 32,  1, 89},
    Card{"A40",        44.3,  150,  37,  696,  16, 32,  3, 86},
    Card{"A6000",      47.4,  155,  39,  768,  16, 32,  3, 86},
    Card{"L40S",       44.3,  362,  92,  864,  16, 32,  6, 89},
    Card{"A100 PCIe 40GB", 39.4, 312, 19, 1555, 16, 32, 12, 80},
    Card{"A100 PCIe",  79.1,  312,  19, 1935,  16, 32, 12, 80},
    Card{"A100 40GB",  39.4,  312,  19, 1555, 300, 32, 25, 80},
    Card{"A100",       79.1,  312,  19, 2039, 300, 32, 25, 80},
    Card{"H100 PCIe",  79.1,  756,  51, 2000,  32, 64, 25, 90},
    Card{"H100 NVL",   93,    835,  60, 3900, 300, 64, 25, 90},
    Card{"H100",       79.1,  989,  67, 3350, 450, 64, 50, 90},
    Card{"H200 NVL",  139.7,  835,  60, 4800, 450, 64, 25, 90},
    Card{"H200",      139.7,  989,  67, 4800, 450, 64, 50, 90},
    Card{"B200",      178.3, 2250,  75, 8000, 900, 64, 50, 100},
};
// clang-format on

// In lower case, with "rtx" left out, since people write both "RTX 3090" and "3090".
std::set<std::string> words_of(std::string_view name) {
  std::set<std::string> words;
  std::string word;
  for (const char letter : std::string(name) + " ") {
    if (std::isalnum(static_cast<unsigned char>(letter)) != 0) word += static_cast<char>(std::tolower(letter));
    if (word == "rtx") word.clear();
    if (std::isalnum(static_cast<unsigned char>(letter)) == 0 && !word.empty()) words.insert(std::exchange(word, {}));
  }
  return words;
}

const Card* card_named(std::string_view name) {
  const std::set<std::string> words = words_of(name);
  for (const Card& card : kCards) {
    if (std::ranges::includes(words, words_of(card.name))) return &card;
  }
  return nullptr;
}

Machine machine_of(const Card& card) {
  const double traffic = 1e9 * kTrafficEfficiency;
  return {.name = std::string(card.name),
          .runs_bf16 = card.capability >= 80,
          .suits_cudnn = card.capability == 90 || card.capability == 100,
          .memory = std::llround(card.gibibytes * 1024) * kMebibyte,
          .rates = {card.teraflops_16_bits * 1e12 * kProductEfficiency, card.teraflops_fp32 * 1e12 * kProductEfficiency,
                    card.memory_rate * traffic, card.bus_rate * traffic, 4e-6},
          .in_node = {card.peer_rate * traffic, 1e-5, true},
          .between_nodes = {card.network_rate * traffic, 2e-5, true}};
}

}  // namespace

void Machine::apply(const RuntimeSettings& settings) {
  if (settings.intra_node_bandwidth) in_node.bytes_per_second = *settings.intra_node_bandwidth * kTrafficEfficiency;
  if (settings.inter_node_bandwidth)
    between_nodes.bytes_per_second = *settings.inter_node_bandwidth * kTrafficEfficiency;
}

int64_t Machine::overhead(int groups) const {
  if (!gpu) return 0;
  return kContextBytes + groups * (in_node.bytes_per_second < kSlowestNvlink ? kGroupBytes : kNvlinkGroupBytes);
}

// Machine::overhead counts each rank's context, of which all but the late part has left the free memory already.
int64_t usable_gpu_memory(int64_t total, int64_t free, int64_t ranks) {
  return std::min(total, free + ranks * (kContextBytes - kLateCudaBytes));
}

double gpu_peak_flops(std::string_view name, DType dtype, double at_highest_clock) {
  const Card* card = card_named(name);
  if (card == nullptr) return at_highest_clock;
  return std::min(at_highest_clock, 1e12 * (dtype == DType::kFp32 ? card->teraflops_fp32 : card->teraflops_16_bits));
}

Machine cpu_machine() {
  return {.name = "CPU",
          .gpu = false,
          .memory = host_memory_bytes() / 16 * 15,  // The rest is for the programs, their rows and the system.
          .rates = {2e11, 1e11, 1e10, 1e10, 2e-6},
          .in_node = {2e9, 2e-5, false},
          .between_nodes = {1e9, 5e-5, false}};
}

std::optional<Machine> gpu_machine(std::string_view name) {
  const Card* card = card_named(name);
  return card == nullptr ? std::nullopt : std::optional(machine_of(*card));
}

Machine typical_gpu_machine(std::optional<int64_t> memory) {
  const Machine workstation = gpu_machine("A6000").value();
  return memory && *memory < workstation.memory + 1024 * kMebibyte ? workstation : gpu_machine("A100").value();
}

std::string known_gpus() {
  std::string names;
  for (const Card& card : kCards) names += (names.empty() ? "" : ", ") + std::string(card.name);
  return names;
}

}  // namespace preftune::runtime
