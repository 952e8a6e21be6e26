// Hands whole passes of attention to cuDNN. A pass is cut into runs of prompts, with their followers, whose longest
// texts fall into one bucket of lengths. A run is cut into calls by segments and by heads, which bounds the workspace.
#pragma once

#include <initializer_list>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "backend/operations.h"
#include "backend/vendor_attention.h"
#include "cuda/cudnn.h"
#include "cuda/handles.h"
#include "cuda/streams.h"

namespace preftune::cuda {

class CudnnAttention final : public VendorAttention {
 public:
  // Only there is its backward pass over ragged sequences deterministic, and faster than our kernels.
  static bool suits(int capability) { return capability == 90 || capability == 100; }

  CudnnAttention(std::unique_ptr<Cudnn> library, Streams& streams, int64_t most_bytes = kMostWorkspaceBytes)
      : library_(std::move(library)), streams_(streams), most_bytes_(most_bytes) {}

  std::string name() const override { return "cuDNN " + library_->version(); }
  void set_use(Use use) override { use_ = use; }
  void reset() override;
  int64_t passes() const override { return passes_; }
  std::string refusal() const override { return refusal_; }

  // False, with nothing done, unless it has plans for all of the pass.
  bool try_to_run(const op::AttentionForward& forward);
  bool try_to_run(const op::AttentionBackward& backward);

 private:
  struct Plan {
    RaggedShape shape;                   // Of a call.
    std::unique_ptr<CudnnPlan> library;  // Null if it was refused.
    std::string refusal;
  };
  struct Run {
    Range segments;
    Plan* plan;
  };

  bool refuse(std::string reason);
  bool takes(const op::Attention& attention, std::initializer_list<Tensor> others);
  RaggedShape cut_for_calls(RaggedShape whole) const;
  Plan* plan_for(const RaggedShape& whole);
  std::vector<Run> runs_of(const op::Attention& attention, RaggedShape whole);
  bool try_to_run(const op::AttentionBackward& pass, bool backward);
  void run(const op::AttentionBackward& pass, const Run& run, Range kv_heads);

  std::unique_ptr<Cudnn> library_;
  Streams& streams_;
  int64_t most_bytes_;
  Use use_ = Use::kOff;
  std::map<RaggedShape, Plan> plans_;  // By the shape with all heads, and no sequences.
  DeviceMemory workspace_;
  int64_t workspace_bytes_ = 0;
  int64_t passes_ = 0;
  std::string refusal_;
};

}  // namespace preftune::cuda
