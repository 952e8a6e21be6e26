#include "cases/operands.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "base/error.h"
#include "base/random.h"
#include "cases/host_element.h"

namespace preftune::cases {
namespace {

constexpr int64_t kGuardElements = 256;
constexpr int64_t kPeriod = 262139;  // A prime. The draws repeat after it, so that a huge tensor fills quickly.

// A signalling NaN, alone or twice over as fp32. It spoils a result that reads it, and even adding zero changes it.
uint16_t guard_bits(DType dtype) { return dtype == DType::kFp16 ? 0x7D5A : 0x7FA5; }

// `tensor`, which lies inside `whole`, at the same place in a copy of `whole`.
Tensor moved_to(void* copy, const Tensor& whole, Tensor tensor) {
  tensor.data = static_cast<std::byte*>(copy) + (tensor.row<std::byte>() - whole.row<std::byte>());
  return tensor;
}

// They are kept, because drawing them would take most of the time of a case with wide rows.
std::vector<float> normal_draws(const char* name, int64_t count) {
  thread_local std::map<std::string, std::vector<float>> kept;
  std::vector<float>& draws = kept[name];
  const RandomStream random = RandomStream(0).fork(name);
  while (std::ssize(draws) < count) draws.push_back(random.normal(draws.size()));
  return {draws.begin(), draws.begin() + count};
}

void fill_randomly(const Tensor& tensor, const char* name, const Operands::Values& values) {
  std::vector<float> draws = normal_draws(name, std::min(tensor.size(), kPeriod));
  if (values) {
    for (float& draw : draws) draw = values(draw);
  }
  std::vector<std::byte> rounded(draws.size() * size_of(tensor.dtype));
  const Tensor period = Tensor::dense(rounded.data(), tensor.dtype, 1, std::ssize(draws));
  convert_on_host(period, view_of(draws));
  for (int64_t done = 0; done < tensor.size();) {
    const int64_t count = std::min(tensor.cols - done % tensor.cols, kPeriod - done % kPeriod);
    std::memcpy(tensor.address(done / tensor.cols, done % tensor.cols), period.address(0, done % kPeriod),
                count * size_of(tensor.dtype));
    done += count;
  }
}

}  // namespace

Tensor Operands::add(const char* name, Shape shape, Accuracy accuracy, const std::function<void(const Tensor&)>& fill) {
  int64_t stride = shape.cols;
  if (layout_ == Layout::kPadded) stride = round_up(shape.cols, 8) + 8;
  if (layout_ == Layout::kMisaligned) stride = round_up(shape.cols, 2) + 3;
  const int64_t start = kGuardElements + (layout_ == Layout::kMisaligned ? 1 : 0);

  Tensor whole = Tensor::dense(nullptr, shape.dtype, 1, start + shape.rows * stride + kGuardElements);
  const int64_t bytes = whole.bytes();
  whole.data = backend_.allocate(bytes);
  if (whole.data == nullptr) throw Error("{} has no room for the {} bytes of {}", backend_.info().name, bytes, name);
  const std::shared_ptr<void> memory(whole.data, [&backend = backend_, bytes](void* p) { backend.release(p, bytes); });
  const Tensor tensor{whole.address(0, start), shape.dtype, shape.rows, shape.cols, stride};

  std::vector<uint16_t> image(bytes / 2, guard_bits(shape.dtype));
  fill(moved_to(image.data(), whole, tensor));
  backend_.upload(whole, moved_to(image.data(), whole, whole));
  operands_.push_back({name, accuracy, memory, whole, tensor});
  return tensor;
}

Tensor Operands::input(const char* name, Shape shape, const Values& values) {
  return updated(name, shape, Accuracy::kExact, values);
}

Tensor Operands::updated(const char* name, Shape shape, Accuracy accuracy, const Values& values) {
  return add(name, shape, accuracy, [&](const Tensor& host) { fill_randomly(host, name, values); });
}

Tensor Operands::output(const char* name, Shape shape, Accuracy accuracy) {
  return add(name, shape, accuracy, [](const Tensor&) {});
}

Tensor Operands::integers(const char* name, std::span<const int32_t> values) {
  return add(name, {DType::kInt32, 1, std::ssize(values)}, Accuracy::kExact,
             [&](const Tensor& host) { convert_on_host(host, view_of(values)); });
}

Tensor Operands::random_bits(const char* name, int64_t rows, int64_t cols) {
  const RandomStream random = RandomStream(0).fork(name);
  return add(name, {DType::kInt32, rows, cols}, Accuracy::kExact, [&](const Tensor& host) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t col = 0; col < cols; ++col) host.row<uint32_t>(row)[col] = random.bits(row * cols + col);
    }
  });
}

Tensor Operands::note_chain(const Tensor& result, DType factors, int roundings) {
  if (backend_.info().host_memory || factors == kFp32) return result;
  for (Operand& operand : operands_) {
    if (operand.tensor.data == result.data) operand.chain_error = roundings * rounding_error(factors);
  }
  return result;
}

Result Operands::download() const {
  Result result;
  for (const Operand& operand : operands_) {
    std::vector<uint16_t> image(operand.whole.bytes() / 2);
    backend_.download(moved_to(image.data(), operand.whole, operand.whole), operand.whole);
    const Tensor host = moved_to(image.data(), operand.whole, operand.tensor);
    const uint16_t guard = guard_bits(host.dtype);
    const int64_t halves = size_of(host.dtype) / 2;

    Output& output = result.emplace_back(Output{operand.name, host.dtype, operand.accuracy, host.cols});
    output.tensor_core_terms = tensor_core_terms_;
    output.chain_error = operand.chain_error;
    output.values.reserve(host.size());
    for (int64_t row = 0; row < host.rows; ++row) {
      for (int64_t col = 0; col < host.cols; ++col) {
        output.values.push_back(operand.accuracy == Accuracy::kScratch ? 0 : get(host, row, col));
      }
      std::fill_n(host.row<uint16_t>(row), host.cols * halves, guard);
    }
    output.damaged_guards = ceil_div(std::ssize(image) - std::ranges::count(image, guard), halves);
  }
  return result;
}

}  // namespace preftune::cases
