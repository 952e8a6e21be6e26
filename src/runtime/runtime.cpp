#include "runtime/runtime.h"

#include <utility>

#include "base/log.h"

namespace preftune::runtime {

Runtime::Runtime(Hardware hardware, const Layout& layout)
    : layout_(layout),
      hardware_(std::move(hardware)),
      mesh_(world(), layout.mesh(), device(), hardware_.collectives()) {
  if (layout.zero_stage == 3 && mesh_.shard.size() > 1) device().backend().expect_gathered_weights();
}

void Runtime::announce() const {
  hardware_.announce();
  log_info("layout     {}", describe(layout_));
}

}  // namespace preftune::runtime
