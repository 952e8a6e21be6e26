#include "backend/device.h"

namespace preftune::inline backend {

Buffer Device::zeros(DType dtype, int64_t rows, int64_t cols, Memory kind) {
  Buffer buffer(pool(kind), dtype, rows, cols);
  run(op::Zero{buffer});
  return buffer;
}

Buffer Device::copy_of(const Tensor& values) {
  Buffer copy = empty(values.dtype, values.rows, values.cols);
  run(op::Copy{copy, values});
  return copy;
}

Buffer Device::upload(const Tensor& host) {
  Buffer buffer = empty(host.dtype, host.rows, host.cols);
  if (meter_) meter_->begin_operation({"upload", {host}});
  backend_->upload(buffer, host);
  if (meter_) meter_->end();
  return buffer;
}

std::vector<float> Device::download(const Tensor& values) {
  std::vector<float> host(values.size());
  if (meter_) meter_->begin_operation({"download", {values}});
  backend_->download(view_of(host).reshaped(values.rows, values.cols), values);
  if (meter_) meter_->end();
  return host;
}

}  // namespace preftune::inline backend
