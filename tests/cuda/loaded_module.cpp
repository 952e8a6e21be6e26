#include "cuda/loaded_module.h"

#include <cstdlib>
#include <string>

#include "base/error.h"

namespace preftune {

CudaModule& module_under_test() {
  const char* chosen = std::getenv("PREFTUNE_CUDA_MODULE");
  const char* path = chosen == nullptr ? PREFTUNE_EMULATED_MODULE : chosen;
  std::string reason;
  CudaModule* module = load_cuda_module(path, reason);
  if (module == nullptr) throw Error("{}: {}", path, reason);
  return *module;
}

bool is_emulated(const Backend& backend) { return backend.info().name.starts_with("Emulated"); }

DeviceTensor::DeviceTensor(Backend& backend, DType dtype, int64_t rows, int64_t cols)
    : backend_(backend), tensor_(Tensor::dense(nullptr, dtype, rows, cols)) {
  tensor_.data = backend.allocate(tensor_.bytes());
  require(tensor_.data != nullptr, "the device has room for the test");
  memory_.reset(tensor_.data, [&backend, bytes = tensor_.bytes()](void* memory) { backend.release(memory, bytes); });
}

DeviceTensor::DeviceTensor(Backend& backend, std::span<const float> values, DType dtype)
    : DeviceTensor(backend, dtype, 1, std::ssize(values)) {
  std::vector<std::byte> bytes(tensor_.bytes());
  const Tensor host = Tensor::dense(bytes.data(), dtype, 1, tensor_.cols);
  convert_on_host(host, view_of(values));
  backend.upload(tensor_, host);
}

std::vector<float> DeviceTensor::download() const {
  std::vector<std::byte> bytes(tensor_.bytes());
  const Tensor host = Tensor::dense(bytes.data(), tensor_.dtype, 1, tensor_.size());
  backend_.download(host, tensor_.flat());
  std::vector<float> values(tensor_.size());
  convert_on_host(view_of(values), host);
  return values;
}

}  // namespace preftune
