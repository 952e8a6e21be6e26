// The tensors of one case on one back end. Each has an allocation of its own, and lies among guard values.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "cases/result.h"

namespace preftune::cases {

constexpr DType kFp32 = DType::kFp32;

enum class Layout : uint8_t {
  kDense,       // Contiguous, from a multiple of 256 bytes.
  kPadded,      // Each row starts at a multiple of 16 bytes, after a gap.
  kMisaligned,  // An odd start and an odd stride.
};

struct Shape {
  DType dtype = DType::kFp32;
  int64_t rows = 0;
  int64_t cols = 0;
};

// For Output::tensor_core_terms.
inline int64_t tensor_core_terms(const Backend& backend, DType factors, int64_t terms) {
  return backend.info().host_memory || factors == kFp32 ? 0 : terms;
}

class Operands {
 public:
  // Turns a draw from the standard normal distribution into an element. The draws depend on the tensor's name alone.
  using Values = std::function<float(float)>;

  Operands(Backend& backend, Layout layout) : backend_(backend), layout_(layout) {}

  Backend& backend() const { return backend_; }

  Tensor input(const char* name, Shape shape, const Values& values = {});
  Tensor updated(const char* name, Shape shape, Accuracy accuracy = Accuracy::kFp32, const Values& values = {});
  // Starts as NaN, so that it shows when an element is read, or is left unwritten.
  Tensor output(const char* name, Shape shape, Accuracy accuracy = Accuracy::kFp32);
  Tensor integers(const char* name, std::span<const int32_t> values);
  Tensor random_bits(const char* name, int64_t rows, int64_t cols);  // int32
  // Says that the case is a product of this type with so many terms in a sum. On a GPU's tensor cores, that has a wider
  // bound.
  void note_product(DType factors, int64_t terms) { tensor_core_terms_ = tensor_core_terms(backend_, factors, terms); }
  // Says that a result comes from a chain of matmuls. A GPU rounds their factors to that type, and may then be off by
  // so many roundings. Returns the tensor.
  Tensor note_chain(const Tensor& result, DType factors, int roundings);
  // A copy in host memory that lasts as long as the operands.
  template <class T>
  std::span<const T> keep(const std::vector<T>& values) {
    const auto copy = std::make_shared<const std::vector<T>>(values);
    kept_.push_back(copy);
    return *copy;
  }

  Result download() const;

 private:
  struct Operand {
    std::string name;
    Accuracy accuracy;
    std::shared_ptr<void> memory;
    Tensor whole;  // The allocation, as one row.
    Tensor tensor;
    double chain_error = 0;
  };

  Tensor add(const char* name, Shape shape, Accuracy accuracy, const std::function<void(const Tensor&)>& fill);

  Backend& backend_;
  Layout layout_;
  int64_t tensor_core_terms_ = 0;
  std::vector<Operand> operands_;
  std::vector<std::shared_ptr<const void>> kept_;
};

}  // namespace preftune::cases
