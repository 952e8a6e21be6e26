#include "cuda/cudnn_attention.h"

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "cuda/attention.h"
#include "cuda/operands.h"
#include "cuda/ragged.h"
#include "cuda/status.h"

namespace preftune::cuda {
namespace {

// A call has room for so many keys, which is more than a micro-batch has, but for at most so many sequences.
constexpr int64_t kKeysInCall = 16384;
constexpr int64_t kMostSequences = 32;

// As a training pass packs them: in order, each with its own keys, and each prefix the prompt that it follows.
bool are_packed(std::span<const op::Segment> segments) {
  int32_t row = 0;
  const op::Segment* prompt = nullptr;
  int32_t followers_left = 0;
  for (const op::Segment& segment : segments) {
    if (segment.query_begin != row || segment.key_begin != row || segment.key_count != segment.query_count)
      return false;
    row += segment.query_count;
    if (followers_left == 0) {
      if (segment.prefix_count > 0) return false;
      prompt = &segment;
      followers_left = segment.followers;
    } else if (segment.prefix_begin == prompt->key_begin && segment.prefix_count == prompt->key_count &&
               segment.followers == 0) {
      --followers_left;
    } else {
      return false;
    }
  }
  return followers_left == 0;
}

}  // namespace

void CudnnAttention::reset() {
  use_ = Use::kOff;
  streams_.settle();
  plans_.clear();
  workspace_.reset();
  workspace_bytes_ = 0;
}

bool CudnnAttention::refuse(std::string reason) {
  refusal_ = std::move(reason);
  return false;
}

bool CudnnAttention::takes(const op::Attention& attention, std::initializer_list<Tensor> others) {
  if (use_ == Use::kOff || attention.q.empty() || attention.decodes() || !attention.pages.empty()) return false;
  if (attention.q.dtype == DType::kFp32) return refuse("it takes only 16 bits");
  if (attention.soft_cap > 0) return refuse("it has no soft cap");
  if (attention.head_offset != 0 || attention.q.cols != attention.group_size * attention.k.cols)
    return refuse("this rank's query heads are not whole groups");
  if (attention.head_size % kChunk != 0 || !rows_aligned(kChunk, {attention.q, attention.k, attention.v}) ||
      !rows_aligned(kChunk, others)) {
    return refuse("the heads are not aligned to 16 bytes");
  }
  return are_packed(attention.segments);
}

// For each head and position, a deterministic backward pass on sm_90 keeps a 16-bit score for every other position, and
// both GPUs up to 8 bytes for each column. Those get half the room.
RaggedShape CudnnAttention::cut_for_calls(RaggedShape whole) const {
  RaggedShape call = whole;
  call.sequences = static_cast<int>(std::clamp<int64_t>(kKeysInCall / whole.longest, 1, kMostSequences));
  const int64_t of_head = call.longest * (int64_t{2} * call.longest + int64_t{8} * call.head_size);
  const auto fits = [&] { return of_head * call.sequences * call.heads <= most_bytes_ / 2; };
  while (call.backward && !fits() && (call.sequences > 1 || call.kv_heads > 1)) {
    if (call.sequences > 1) {
      call.sequences /= 2;
      continue;
    }
    while (whole.kv_heads % --call.kv_heads != 0) {
    }
    call.heads = whole.heads / whole.kv_heads * call.kv_heads;
  }
  return call;
}

// Null if there is none that may be used.
CudnnAttention::Plan* CudnnAttention::plan_for(const RaggedShape& whole) {
  if (use_ == Use::kOnTrial && !plans_.contains(whole)) {
    streams_.wait_until_idle();  // A kernel is compiled and loaded, and the workspace may move.
    Plan plan{cut_for_calls(whole)};
    plan.library = library_->plan(plan.shape, plan.refusal);
    const int64_t bytes =
        plan.library ? RaggedWorkspace(plan.shape, nullptr).bytes + plan.library->workspace_bytes() : 0;
    if (bytes > most_bytes_) {
      plan.library.reset();
      plan.refusal = fmt::format("it would need {} of workspace", format_bytes(bytes));
    } else if (bytes > workspace_bytes_) {
      workspace_.reset();
      workspace_bytes_ = 0;
      workspace_ = make_device_memory(bytes);
      workspace_bytes_ = bytes;
    }
    plans_.emplace(whole, std::move(plan));
  }
  const auto known = plans_.find(whole);
  if (known == plans_.end()) return nullptr;
  if (known->second.library) return &known->second;
  refusal_ = known->second.refusal;
  return nullptr;
}

// Empty if a run has no plan.
std::vector<CudnnAttention::Run> CudnnAttention::runs_of(const op::Attention& attention, RaggedShape whole) {
  std::vector<Run> runs;
  for (Range family; family.end < std::ssize(attention.segments);) {
    family = {family.end, family.end + 1 + attention.segments[family.end].followers};
    int64_t longest = 0;
    for (const op::Segment& segment : attention.segments.subspan(family.begin, family.size()))
      longest = std::max<int64_t>(longest, segment.prefix_count + segment.key_count);
    whole.longest = static_cast<int>(bucket_of(longest));
    Plan* const plan = plan_for(whole);
    if (plan == nullptr) return {};
    if (runs.empty() || runs.back().plan != plan) runs.push_back({family, plan});
    runs.back().segments.end = family.end;
  }
  return runs;
}

bool CudnnAttention::try_to_run(const op::AttentionForward& forward) {
  if (!takes(forward.attention, {forward.out})) return false;
  check_attention(forward);
  return try_to_run({.out = forward.out, .log_sum_exp = forward.log_sum_exp, .attention = forward.attention}, false);
}

bool CudnnAttention::try_to_run(const op::AttentionBackward& backward) {
  if (!takes(backward.attention,
             {backward.q_gradient, backward.k_gradient, backward.v_gradient, backward.out_gradient, backward.out})) {
    return false;
  }
  check_attention(backward);
  return try_to_run(backward, true);
}

// A forward pass comes as a backward one without gradients.
bool CudnnAttention::try_to_run(const op::AttentionBackward& pass, bool backward) {
  const op::Attention& attention = pass.attention;
  const RaggedShape whole{.backward = backward,
                          .dtype = attention.q.dtype,
                          .heads = static_cast<int>(attention.q.cols / attention.head_size),
                          .kv_heads = static_cast<int>(attention.k.cols / attention.head_size),
                          .head_size = attention.head_size,
                          .scale = attention.scale,
                          .window = attention.window,
                          .q_stride = attention.q.stride,
                          .out_stride = pass.out.stride,
                          .q_gradient_stride = pass.q_gradient.stride,
                          .out_gradient_stride = pass.out_gradient.stride};
  const std::vector<Run> runs = runs_of(attention, whole);
  // In a job, the workspace holds whatever the last call left.
  if (use_ == Use::kOnTrial && !runs.empty())
    check(cudaMemsetAsync(workspace_.get(), 0xFF, workspace_bytes_, streams_.compute()), "cudaMemsetAsync");
  for (const Run& one : runs) {
    for (Range kv_heads; kv_heads.end < whole.kv_heads;) {
      kv_heads = {kv_heads.end, kv_heads.end + one.plan->shape.kv_heads};
      run(pass, one, kv_heads);
    }
  }
  passes_ += runs.empty() ? 0 : 1;
  return !runs.empty();
}

void CudnnAttention::run(const op::AttentionBackward& pass, const Run& run, Range kv_heads) {
  const op::Attention& attention = pass.attention;
  const RaggedShape& shape = run.plan->shape;
  const RaggedWorkspace workspace(shape, workspace_.get());
  const Range heads = kv_heads.scaled(attention.group_size);
  const Range key_cols = kv_heads.scaled(shape.head_size);
  const auto offsets = [&](RaggedWorkspace::Offsets kind) { return workspace.offsets.row<const int64_t>(kind); };
  const auto copied = [&](const Tensor& copy) {
    return RaggedOperands::Ragged{copy.data, copy.empty() ? nullptr : offsets(RaggedWorkspace::kOfKeys)};
  };
  int parity = 0;
  for (int64_t first = run.segments.begin; first < run.segments.end; first += shape.sequences, parity = 1 - parity) {
    const auto in_place = [&](const Tensor& tensor, RaggedWorkspace::Offsets kind) -> RaggedOperands::Ragged {
      if (tensor.empty()) return {};
      return {tensor.address(attention.segments[first].query_begin, heads.begin * shape.head_size), offsets(kind)};
    };
    const RaggedCall call{shape,
                          attention.device_segments.row<const op::Segment>() + first,
                          static_cast<int>(std::min<int64_t>(shape.sequences, run.segments.end - first)),
                          parity,
                          attention.k.slice_cols(key_cols),
                          attention.v.slice_cols(key_cols),
                          pass.log_sum_exp.slice_rows(heads)};
    streams_.pace();
    cudaStream_t stream = streams_.compute();
    gather_ragged(call, workspace, stream);
    run.plan->library->run({.query_counts = workspace.counts.row<const int32_t>(0),
                            .key_counts = workspace.counts.row<const int32_t>(1),
                            .q = in_place(attention.q, RaggedWorkspace::kOfQ),
                            .k = copied(workspace.k),
                            .v = copied(workspace.v),
                            .out = in_place(pass.out, RaggedWorkspace::kOfOut),
                            .log_sum_exp = workspace.log_sum_exp.row<float>(),
                            .out_gradient = in_place(pass.out_gradient, RaggedWorkspace::kOfOutGradient),
                            .q_gradient = in_place(pass.q_gradient, RaggedWorkspace::kOfQGradient),
                            .k_gradient = copied(workspace.k_gradient),
                            .v_gradient = copied(workspace.v_gradient)},
                           static_cast<char*>(workspace_.get()) + workspace.bytes, stream);
    if (shape.backward) {
      scatter_key_gradients(call, workspace, pass.k_gradient.slice_cols(key_cols), pass.v_gradient.slice_cols(key_cols),
                            stream);
    } else {
      scatter_log_sum_exp(call, workspace, stream);
    }
  }
}

}  // namespace preftune::cuda
