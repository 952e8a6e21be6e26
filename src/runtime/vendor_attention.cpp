#include "runtime/vendor_attention.h"

#include <algorithm>

#include "base/log.h"
#include "base/timer.h"
#include "base/words.h"
#include "cases/vendor_trials.h"

namespace preftune::runtime {
namespace {

// That of the first rank which has one.
std::string first_text(const parallel::World& world, const std::string& own) {
  const std::vector<std::string> all = world.all().all_gather_text(own);
  const auto first = std::ranges::find_if(all, [](const std::string& text) { return !text.empty(); });
  return first == all.end() ? "" : *first;
}

}  // namespace

void adopt_vendor_attention(Runtime& runtime, const std::function<void(const OperationObserver&)>& dry_run,
                            int64_t longest_text, bool plan_has_room) {
  if (!runtime.hardware().tries_cudnn() || runtime.device().compute_type() == DType::kFp32) return;
  const parallel::World& world = runtime.world();
  const parallel::World::Phase phase(world, "checking cuDNN", "gpu_check");
  const Stopwatch stopwatch;
  Backend& gpu = runtime.device().backend();
  VendorAttention* vendor = nullptr;
  std::string obstacle;
  world.run_and_agree([&] { vendor = gpu.open_vendor_attention(obstacle); });
  if (vendor != nullptr && !plan_has_room)
    obstacle = fmt::format("the plan leaves less than {} for it", format_bytes(VendorAttention::kMostWorkspaceBytes));
  obstacle = first_text(world, obstacle);
  if (!obstacle.empty()) return log_info("attention  runs in our own kernels, and not in cuDNN: {}", obstacle);
  if (world.all().max(vendor == nullptr ? 1 : 0) > 0 || vendor == nullptr) return;

  cases::VendorTrials::Outcome outcome;
  world.run_and_agree([&] {
    cases::VendorTrials trials;
    dry_run([&](const Operation& operation) { trials.add(operation); });
    outcome = trials.run(gpu, *vendor, longest_text);
  });
  const std::string fault = first_text(world, outcome.fault);
  const std::string refusal = first_text(world, outcome.refusal);
  const int64_t passed = world.all().max(outcome.passed);
  if (!fault.empty()) {
    log_warning("{} failed its check, so attention runs in our own kernels, which have passed theirs: {}",
                vendor->name(), fault);
    return vendor->reset();
  }
  if (passed > 0) {
    vendor->set_use(VendorAttention::Use::kOn);
    runtime.add_library(world.all().broadcast_text(vendor->name()));
    log_info("attention  {} agrees with our own kernels in {} ({:.1f} s)", vendor->name(), counted(passed, "case"),
             stopwatch.seconds());
  }
  if (!refusal.empty()) log_info("attention  {} does not take {}", vendor->name(), refusal);
}

}  // namespace preftune::runtime
