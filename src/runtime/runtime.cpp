#include "runtime/runtime.h"

#include <utility>

#include "base/log.h"

namespace preftune::runtime {
namespace {

Layout simplest_layout(const LayoutSettings& settings, const Machine& machine) {
  Layout layout = possible_layouts(settings, machine.ranks, machine.ranks_per_node).front();
  layout.micro_batch_tokens = settings.micro_batch_tokens.value_or(machine.enough_tokens());
  layout.logit_chunk = settings.logit_chunk.value_or(layout.logit_chunk);
  return layout;
}

}  // namespace

Runtime::Runtime(Hardware hardware, const Layout& layout)
    : layout_(layout),
      hardware_(std::move(hardware)),
      mesh_(world(), layout.mesh(), device(), hardware_.collectives()) {}

Runtime::Runtime(Hardware&& hardware, const LayoutSettings& settings)
    : layout_(simplest_layout(settings, hardware.machine())),
      hardware_(std::move(hardware)),
      mesh_(world(), layout_.mesh(), device(), hardware_.collectives()) {}

void Runtime::announce() const {
  hardware_.announce();
  log_info("layout     {}", describe(layout_));
}

}  // namespace preftune::runtime
