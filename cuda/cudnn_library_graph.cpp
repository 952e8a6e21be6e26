// Describes attention to cuDNN as a graph, and runs it. This file takes long to compile, so it holds nothing else.
#include <cudnn_frontend.h>

#include <exception>
#include <unordered_map>
#include <utility>

#include "base/error.h"
#include "cuda/cudnn_library.h"

void* cudnn_frontend::cudnn_dlhandle = nullptr;  // The frontend looks up cuDNN's functions here.

namespace preftune::cuda {
namespace {

namespace fe = cudnn_frontend;
using GraphTensor = std::shared_ptr<fe::graph::Tensor_attributes>;

// The ids by which a run binds addresses to the graph's tensors.
enum Id : int64_t {
  kQueryCounts = 1,
  kKeyCounts,
  kLogSumExp,
  kQ,
  kK,
  kV,
  kOut,
  kOutGradient,
  kQGradient,
  kKGradient,
  kVGradient,
};

constexpr int64_t offsets_id(Id ragged) { return ragged + kVGradient; }

void throw_if_bad(fe::error_t status) {
  if (status.is_bad()) throw Error("{}", status.get_message());
}

class AttentionGraph {
 public:
  AttentionGraph(fe::graph::Graph& graph, const RaggedShape& shape) : graph_(graph), shape_(shape) {}

  void add_forward() {
    auto options = masked<fe::graph::SDPA_attributes>().set_generate_stats(true);
    auto [out, log_sum_exp] = graph_.sdpa(per_query(input(), kQ, shape_.q_stride), per_key(input(), kK),
                                          per_key(input(), kV), std::move(options));
    per_query(out, kOut, shape_.out_stride)->set_output(true);
    statistics(log_sum_exp)->set_output(true);
  }

  // Without max_total_seq_len, the intermediate results in the workspace are padded to `longest`, whatever the strides.
  void add_backward() {
    auto options = masked<fe::graph::SDPA_backward_attributes>().set_deterministic_algorithm(true);
    auto [q_gradient, k_gradient, v_gradient] = graph_.sdpa_backward(
        per_query(input(), kQ, shape_.q_stride), per_key(input(), kK), per_key(input(), kV),
        per_query(input(), kOut, shape_.out_stride), per_query(input(), kOutGradient, shape_.out_gradient_stride),
        statistics(input()), std::move(options));
    per_query(q_gradient, kQGradient, shape_.q_gradient_stride)->set_output(true);
    per_key(k_gradient, kKGradient)->set_output(true);
    per_key(v_gradient, kVGradient)->set_output(true);
  }

 private:
  // cuDNN keeps key j for the query at position i if j <= i + right bound and j > i - left bound.
  template <class Options>
  Options masked() {
    Options options;
    options.set_attn_scale(shape_.scale)
        .set_padding_mask(true)
        .set_seq_len_q(integers(kQueryCounts, shape_.sequences, fe::DataType_t::INT32))
        .set_seq_len_kv(integers(kKeyCounts, shape_.sequences, fe::DataType_t::INT32))
        .set_diagonal_alignment(fe::DiagonalAlignment_t::BOTTOM_RIGHT)
        .set_diagonal_band_right_bound(0);
    if (shape_.window > 0 && shape_.window < shape_.longest) options.set_diagonal_band_left_bound(shape_.window);
    return options;
  }

  GraphTensor input() { return graph_.tensor(fe::graph::Tensor_attributes()); }

  GraphTensor integers(int64_t id, int64_t count, fe::DataType_t type) {
    GraphTensor tensor = input();
    tensor->set_uid(id).set_dim({count, 1, 1, 1}).set_stride({1, 1, 1, 1}).set_data_type(type);
    return tensor;
  }

  // [sequences, heads, longest, head_size], where the offsets take the place of the first stride.
  GraphTensor ragged(GraphTensor tensor, Id id, int heads, int64_t token_stride) {
    tensor->set_uid(id)
        .set_dim({shape_.sequences, heads, shape_.longest, shape_.head_size})
        .set_stride({shape_.longest * token_stride, shape_.head_size, token_stride, 1})
        .set_ragged_offset(integers(offsets_id(id), shape_.sequences + 1, fe::DataType_t::INT64));
    return tensor;
  }

  GraphTensor per_query(GraphTensor tensor, Id id, int64_t token_stride) {
    return ragged(std::move(tensor), id, shape_.heads, token_stride);
  }

  GraphTensor per_key(GraphTensor tensor, Id id) {
    return ragged(std::move(tensor), id, shape_.kv_heads, int64_t{shape_.kv_heads} * shape_.head_size);
  }

  GraphTensor statistics(GraphTensor tensor) {
    tensor->set_uid(kLogSumExp)
        .set_dim({shape_.sequences, shape_.heads, shape_.longest, 1})
        .set_stride({int64_t{shape_.heads} * shape_.longest, shape_.longest, 1, 1})
        .set_data_type(fe::DataType_t::FLOAT);
    return tensor;
  }

  fe::graph::Graph& graph_;
  const RaggedShape& shape_;
};

class GraphPlan final : public CudnnPlan {
 public:
  GraphPlan(const CudnnContext& context, const RaggedShape& shape)
      : handle_(context.handle), backward_(shape.backward) {
    graph_.set_io_data_type(shape.dtype == DType::kBf16 ? fe::DataType_t::BFLOAT16 : fe::DataType_t::HALF)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    // Without these two, the frontend would need the shared CUDA runtime, which a host may lack.
    graph_.set_sm_version(context.architecture);
    graph_.set_cuda_graph_retention(fe::CudaGraphRetention_t::NONE);

    AttentionGraph attention(graph_, shape);
    backward_ ? attention.add_backward() : attention.add_forward();

    // The first deterministic engine in the heuristic's order that builds. Nothing is timed.
    throw_if_bad(graph_.validate());
    throw_if_bad(graph_.build_operation_graph(handle_));
    throw_if_bad(graph_.create_execution_plans({fe::HeurMode_t::A}));
    graph_.deselect_numeric_notes({fe::NumericalNote_t::NONDETERMINISTIC});
    // Ampere's backward engine, which later GPUs fall back to, is wrong where out and its gradient differ in stride.
    if (backward_) graph_.deselect_engines({"eng7"});
    throw_if_bad(graph_.check_support());
    throw_if_bad(graph_.build_plans(fe::BuildPlanPolicy_t::HEURISTICS_CHOICE));
    throw_if_bad(graph_.get_workspace_size(workspace_bytes_));
  }

  int64_t workspace_bytes() const override { return workspace_bytes_; }

  void run(const RaggedOperands& operands, void* workspace, cudaStream_t stream) override try {
    bind(kQueryCounts, operands.query_counts);
    bind(kKeyCounts, operands.key_counts);
    bind(kLogSumExp, operands.log_sum_exp);
    bind(kQ, operands.q);
    bind(kK, operands.k);
    bind(kV, operands.v);
    bind(kOut, operands.out);
    if (backward_) {
      bind(kOutGradient, operands.out_gradient);
      bind(kQGradient, operands.q_gradient);
      bind(kKGradient, operands.k_gradient);
      bind(kVGradient, operands.v_gradient);
    }
    const cudnnStatus_t status = fe::detail::set_stream(handle_, stream);
    if (status != CUDNN_STATUS_SUCCESS) throw Error("cudnnSetStream gave {}", fe::detail::get_error_string(status));
    throw_if_bad(graph_.execute(handle_, addresses_, workspace));
  } catch (const std::exception& failure) {
    throw Error("cuDNN failed in attention's {} pass: {}", backward_ ? "backward" : "forward", failure.what());
  }

 private:
  void bind(int64_t id, const void* address) {
    require(address != nullptr, "cuDNN is given every operand");
    addresses_[id] = const_cast<void*>(address);
  }

  void bind(Id id, const RaggedOperands::Ragged& ragged) {
    bind(id, ragged.data);
    bind(offsets_id(id), ragged.offsets);
  }

  cudnnHandle_t handle_;
  bool backward_;
  fe::graph::Graph graph_;
  int64_t workspace_bytes_ = 0;
  std::unordered_map<int64_t, void*> addresses_;
};

}  // namespace

std::unique_ptr<CudnnPlan> build_cudnn_plan(const CudnnContext& context, const RaggedShape& shape) {
  if (fe::cudnn_dlhandle == nullptr) fe::cudnn_dlhandle = context.library;
  if (fe::cudnn_dlhandle != context.library) throw Error("this process already uses another cuDNN");
  return std::make_unique<GraphPlan>(context, shape);
}

}  // namespace preftune::cuda
