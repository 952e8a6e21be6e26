#include "backend/lora_operations.h"
#include "cases/host_element.h"
#include "cases/plain.h"

namespace preftune::cases {
namespace {

// What dropout and the scale make of an element, in the module that has this inner index.
double factor_of(const op::LoraInput& lora, int64_t inner, int64_t token, int64_t col) {
  if (lora.row_keys.empty()) return lora.scale;
  const bool kept = op::dropout_keeps(lora.seeds[inner / lora.rank], lora.row_keys.row<uint32_t>()[token],
                                      lora.first_column + static_cast<uint32_t>(col), lora.rate);
  return kept ? lora.scale / (1.0 - lora.rate) : 0;
}

// Calls write(row, col, the sum of term(row, col, i) over i < terms) for each element of `out`.
template <class Term, class Write>
void sum_for_each(const Tensor& out, int64_t terms, const Term& term, const Write& write) {
  for (int64_t row = 0; row < out.rows; ++row) {
    for (int64_t col = 0; col < out.cols; ++col) {
      double sum = 0;
      for (int64_t i = 0; i < terms; ++i) sum += term(row, col, i);
      write(out, row, col, sum);
    }
  }
}

}  // namespace

void PlainBackend::run(const op::CopyBlocks& op) {
  for (const op::CopyBlocks::Block& block : op.blocks) run(op::Scale{block.to, block.from, block.scale});
}

void PlainBackend::run(const op::LoraProject& op) {
  const auto term = [&](int64_t token, int64_t inner, int64_t col) {
    return factor_of(op.lora, inner, token, col) * get(op.in, token, col) * get(op.lora.a, inner, col);
  };
  sum_for_each(op.inner, op.in.cols, term, set);
  if (!op.copy.empty()) run(op::Copy{op.copy, op.inner});
}

void PlainBackend::run(const op::LoraInputGradient& op) {
  const auto term = [&](int64_t token, int64_t col, int64_t inner) {
    return factor_of(op.lora, inner, token, col) * get(op.inner_gradient, token, inner) * get(op.lora.a, inner, col);
  };
  sum_for_each(op.in_gradient, op.lora.a.rows, term, add);
}

void PlainBackend::run(const op::LoraGradients& op) {
  const auto of_a = [&](int64_t inner, int64_t col, int64_t token) {
    return factor_of(op.lora, inner, token, col) * get(op.inner_gradient, token, inner) * get(op.in, token, col);
  };
  sum_for_each(op.a_gradient, op.in.rows, of_a, add);
  for (int64_t module = 0; module < op.lora.modules(); ++module) {
    const auto of_b = [&](int64_t output, int64_t rank, int64_t token) {
      return get(op.out_gradients[module], token, output) * get(op.inner, token, module * op.lora.rank + rank);
    };
    sum_for_each(op.b_gradients[module], op.in.rows, of_b, add);
  }
}

}  // namespace preftune::cases
