#include "cuda/replay.h"

#include "cuda/status.h"

namespace preftune::cuda {
namespace {

// A graph of fewer operations saves nothing.
constexpr size_t kShortestGraph = 3;

Graph capture(const std::vector<Replay::Launch>& list, const Context& context) {
  // The default mode would forbid calls to NCCL's threads too.
  check(cudaStreamBeginCapture(context.stream, cudaStreamCaptureModeThreadLocal), "cudaStreamBeginCapture");
  Owner<cudaGraph_t, cudaGraphDestroy> captured;
  const auto end = [&] {
    cudaGraph_t graph = nullptr;
    const cudaError_t status = cudaStreamEndCapture(context.stream, &graph);
    captured.reset(graph);
    return status;
  };
  try {
    for (const Replay::Launch& launch : list) launch(context);
  } catch (...) {
    static_cast<void>(end());  // The first error is the one to report.
    throw;
  }
  check(end(), "cudaStreamEndCapture");
  cudaGraphExec_t graph = nullptr;
  check(cudaGraphInstantiateWithFlags(&graph, captured.get(), 0), "cudaGraphInstantiateWithFlags");
  return Graph(graph);
}

}  // namespace

void Replay::forget() noexcept {
  seen_.clear();
  seen_operations_ = 0;
}

void Replay::append(Launch launch) {
  if (list_.empty()) streams_.defer([this] { run_list(); });
  list_.push_back(std::move(launch));
  if (list_.size() == kLongestList) streams_.catch_up();
}

void Replay::run_list() {
  const std::vector<Launch> list = std::exchange(list_, {});
  const Signature signature = std::exchange(signature_, {});
  const Context context{streams_.compute(), scratch_};
  if (const auto seen = seen_.find(signature.bytes()); seen != seen_.end()) {
    if (!seen->second) seen->second = capture(list, context);
    for (size_t i = 0; i < list.size(); ++i) streams_.pace();
    check(cudaGraphLaunch(seen->second.get(), context.stream), "cudaGraphLaunch");
    return;
  }

  // The first time also loads the kernels and plans the products, so a capture finds all that done.
  for (const Launch& launch : list) {
    streams_.pace();
    launch(context);
  }
  if (list.size() < kShortestGraph) return;
  if (seen_operations_ + list.size() > kMostOperations) forget();
  seen_.emplace(signature.bytes(), nullptr);
  seen_operations_ += list.size();
}

}  // namespace preftune::cuda
