#include "plan/shape_rank.h"

#include <utility>

namespace preftune::plan {
namespace {

// More than any device has, so that everything lies in one slab, as it will.
constexpr int64_t kEndlessBytes = int64_t{1} << 52;

}  // namespace

ShapeRank::ShapeRank(const runtime::Machine& machine, const runtime::Layout& layout, DType precision,
                     parallel::MeshRank rank, OperationObserver observer)
    : layout_(layout),
      device_(std::make_unique<ShapeBackend>(machine.rates, machine.gpu, std::move(observer)), precision),
      mesh_(machine.ranks, layout.mesh(), rank, [&](parallel::AxisKind kind, int size, int stride) {
        const bool in_node = size * stride <= machine.ranks_per_node;
        return backend().simulated_group(size, in_node ? machine.in_node : machine.between_nodes, sent_in(kind));
      }) {
  device_.pool().reserve(kEndlessBytes);
  device_.pool(Memory::kPinned).reserve(kEndlessBytes);
}

}  // namespace preftune::plan
