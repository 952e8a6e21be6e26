#include "cpu/primitives.h"

#include <omp.h>

#include <algorithm>
#include <oneapi/dnnl/dnnl.hpp>
#include <string_view>
#include <unordered_map>

namespace preftune::cpu {
namespace {

// A micro-batch needs about 20 primitives, and each token count needs its own. Making one takes about a millisecond.
constexpr size_t kMostProducts = 256;

dnnl::memory::data_type type_of(const Tensor& tensor) {
  using enum dnnl::memory::data_type;
  if (tensor.dtype == DType::kFp32) return f32;
  return tensor.dtype == DType::kBf16 ? bf16 : f16;
}

int64_t stride_of(const Tensor& tensor) { return tensor.rows == 1 ? tensor.cols : tensor.stride; }

dnnl::memory::desc describe(const Tensor& tensor, bool transposed) {
  const int64_t stride = stride_of(tensor);
  if (transposed) return {{tensor.cols, tensor.rows}, type_of(tensor), dnnl::memory::dims{1, stride}};
  return {{tensor.rows, tensor.cols}, type_of(tensor), dnnl::memory::dims{stride, 1}};
}

// Left alone, oneDNN rearranges each piece of b several times. Doing that once beforehand gains 5 to 15%, if the copy
// serves many rows and stays in the cache. With a transposed `a` it gains nothing.
bool packs_b(const op::Matmul& op) { return !op.transpose_a && op.out.rows >= 400 && op.b.bytes() <= (16 << 20); }

// Empty if oneDNN has nothing for a 16-bit product, or only its reference loops.
dnnl::matmul::primitive_desc plan(const dnnl::engine& engine, const op::Matmul& op) {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  if (op.accumulate) {
    dnnl::post_ops sum;
    sum.append_sum();
    attributes.set_post_ops(sum);
  }
  const auto a = describe(op.a, op.transpose_a);
  auto b = describe(op.b, op.transpose_b);
  if (packs_b(op)) b = {{op.inner(), op.out.cols}, type_of(op.b), dnnl::memory::format_tag::any};
  const auto out = describe(op.out, false);
  const bool optional = op.a.dtype != DType::kFp32;
#if DNNL_VERSION_MAJOR >= 3
  dnnl::matmul::primitive_desc found(engine, a, b, out, attributes, optional);
#else
  dnnl::matmul::primitive_desc found(dnnl::matmul::desc(a, b, out), attributes, engine, optional);
#endif
  if (optional && found && std::string_view(found.impl_info_str()).starts_with("ref")) return {};
  return found;
}

void run_sgemm(const op::Matmul& op) {
  const dnnl::status status =
      dnnl::sgemm(op.transpose_a ? 'T' : 'N', op.transpose_b ? 'T' : 'N', op.out.rows, op.out.cols, op.inner(), 1,
                  op.a.row<float>(0), stride_of(op.a), op.b.row<float>(0), stride_of(op.b), op.accumulate ? 1 : 0,
                  op.out.row<float>(0), stride_of(op.out));
  dnnl::error::wrap_c_api(static_cast<dnnl_status_t>(status), "oneDNN could not multiply");
}

// oneDNN's sets of instructions are bit masks.
bool has_instructions(dnnl::cpu_isa set) {
  const auto wanted = static_cast<unsigned>(set);
  return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & wanted) == wanted;
}

}  // namespace

struct Primitives::Engine {
  dnnl::engine engine{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream{engine};
};

struct Primitives::Product {
  dnnl::matmul primitive;
  std::unordered_map<int, dnnl::memory> arguments;
  int64_t scratchpad_bytes = 0;
  dnnl::reorder pack;  // From `b` to the primitive's weights, if it has its own layout for them.
  dnnl::memory b;
  int64_t packed_bytes = 0;
  int64_t last_call = 0;
};

Primitives::Primitives(int threads) : threads_(threads), engine_(std::make_unique<Engine>()) {
  dnnl::set_primitive_cache_capacity(0);  // It would keep alive what products_ drops.
  const auto can_multiply = [&](DType dtype) {
    const Tensor square = Tensor::dense(nullptr, dtype, 256, 256);
    return static_cast<bool>(plan(engine_->engine, {square, square, square}));
  };
  matrix_units_ = has_instructions(dnnl::cpu_isa::avx512_core_amx);
  // With AVX2 alone, oneDNN's primitives are slower than its BLAS function, most of all for a weight's gradient.
  prefers_sgemm_ = has_instructions(dnnl::cpu_isa::avx2) && !has_instructions(dnnl::cpu_isa::avx512_core);
  // On older AVX-512 CPUs oneDNN emulates bf16, which is slower than widening.
  bf16_units_ = has_instructions(dnnl::cpu_isa::avx512_core_bf16) && can_multiply(DType::kBf16);
  fp16_units_ = can_multiply(DType::kFp16);
}

Primitives::~Primitives() = default;

bool Primitives::has_units_for(DType dtype) const {
  return dtype == DType::kFp32 || (dtype == DType::kBf16 ? bf16_units_ : fp16_units_);
}

Primitives::Product& Primitives::find(const op::Matmul& op) {
  const Key key{op.out.rows,
                op.out.cols,
                op.inner(),
                op.out.stride,
                op.a.stride,
                op.b.stride,
                size_of(op.out.dtype),
                static_cast<int64_t>(op.a.dtype),
                op.transpose_a,
                op.transpose_b,
                op.accumulate};
  if (const auto found = products_.find(key); found != products_.end()) return *found->second;

  auto product = std::make_unique<Product>();
  if (const auto description = plan(engine_->engine, op)) {
    product->primitive = dnnl::matmul(description);
    product->scratchpad_bytes = static_cast<int64_t>(description.scratchpad_desc().get_size());
    for (const auto& [argument, layout] : {std::pair{DNNL_ARG_SRC, description.src_desc()},
                                           {DNNL_ARG_WEIGHTS, description.weights_desc()},
                                           {DNNL_ARG_DST, description.dst_desc()},
                                           {DNNL_ARG_SCRATCHPAD, description.scratchpad_desc()}}) {
      product->arguments.emplace(argument, dnnl::memory(layout, engine_->engine, nullptr));
    }
    if (const auto b = describe(op.b, op.transpose_b); packs_b(op) && description.weights_desc() != b) {
      product->b = dnnl::memory(b, engine_->engine, nullptr);
      product->pack = dnnl::reorder(product->b, product->arguments.at(DNNL_ARG_WEIGHTS));
      product->packed_bytes = static_cast<int64_t>(description.weights_desc().get_size());
    }
  }
  if (products_.size() == kMostProducts) {
    products_.erase(std::ranges::min_element(products_, {}, [](const auto& entry) { return entry.second->last_call; }));
  }
  return *(products_[key] = std::move(product));
}

bool Primitives::try_run(const op::Matmul& op) {
  if (!has_units_for(op.a.dtype)) return false;
  omp_set_num_threads(threads_);  // The only way to tell oneDNN.
  if (prefers_sgemm_ && op.a.dtype == DType::kFp32 && op.out.dtype == DType::kFp32) {
    run_sgemm(op);
    return true;
  }
  Product& product = find(op);
  product.last_call = ++calls_;
  if (!product.primitive) return false;

  dnnl::memory& weights = product.arguments.at(DNNL_ARG_WEIGHTS);
  if (product.pack) {
    product.b.set_data_handle(op.b.data);
    weights.set_data_handle(packed_.take<std::byte>(product.packed_bytes));
    product.pack.execute(engine_->stream, product.b, weights);
  } else {
    weights.set_data_handle(op.b.data);
  }
  product.arguments.at(DNNL_ARG_SRC).set_data_handle(op.a.data);
  product.arguments.at(DNNL_ARG_DST).set_data_handle(op.out.data);
  product.arguments.at(DNNL_ARG_SCRATCHPAD).set_data_handle(scratchpad_.take<std::byte>(product.scratchpad_bytes));
  product.primitive.execute(engine_->stream, product.arguments);
  engine_->stream.wait();
  return true;
}

}  // namespace preftune::cpu
