// A back end as the layers use it: with a memory pool, a compute type, and tensors that own their memory.
#pragma once

#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "backend/backend.h"
#include "backend/memory_pool.h"
#include "backend/meter.h"

namespace preftune::inline backend {

// A tensor that goes back to its pool when it is destroyed. It is dense, but for any spare columns.
class Buffer : public Tensor {
 public:
  Buffer() = default;
  Buffer(MemoryPool& pool, DType dtype, int64_t rows, int64_t cols, int64_t spare_cols = 0)
      : Tensor{
            pool.take(rows * (cols + spare_cols) * size_of(dtype)), dtype, rows, cols, cols + spare_cols, spare_cols},
        pool_(&pool) {}
  Buffer(Buffer&& other) noexcept { swap(other); }
  Buffer& operator=(Buffer&& other) noexcept {
    Buffer(std::move(other)).swap(*this);
    return *this;
  }
  // Stands in for a buffer where there is nothing to copy. It owns nothing.
  static Buffer borrow(const Tensor& tensor) {
    Buffer view;
    static_cast<Tensor&>(view) = tensor;
    return view;
  }
  ~Buffer() {
    if (pool_ != nullptr) pool_->give_back(data, rows * stride * size_of(dtype));
  }

 private:
  void swap(Buffer& other) noexcept {
    std::swap<Tensor>(*this, other);
    std::swap(pool_, other.pool_);
  }

  MemoryPool* pool_ = nullptr;
};

class Device {
 public:
  // Without `timers`, as in the planner, its work is not counted.
  Device(std::unique_ptr<Backend> backend, DType compute_type, Timers* timers = nullptr)
      : backend_(std::move(backend)),
        pool_(*backend_, Memory::kDevice),
        pinned_(*backend_, Memory::kPinned),
        compute_type_(compute_type),
        meter_(timers == nullptr ? nullptr : std::make_unique<Meter>(*timers, backend_->timeline())) {}

  Backend& backend() { return *backend_; }
  MemoryPool& pool(Memory kind = Memory::kDevice) { return kind == Memory::kPinned ? pinned_ : pool_; }
  DType compute_type() const { return compute_type_; }
  Meter* meter() { return meter_.get(); }

  // Lasts as long as the result lives.
  [[nodiscard]] Timers::Phase phase(std::string_view name) { return {meter_ ? &meter_->timers() : nullptr, name}; }

  template <class Operation>
  void run(const Operation& operation) {
    if (meter_) meter_->begin_operation(cost_of(operation));
    backend_->run(operation);
    if (meter_) meter_->end();
  }

  Buffer empty(DType dtype, int64_t rows, int64_t cols) { return {pool_, dtype, rows, cols}; }
  Buffer activations(int64_t rows, int64_t cols, int64_t spare_cols = 0) {
    return {pool_, compute_type_, rows, cols, spare_cols};
  }
  Buffer zeros(DType dtype, int64_t rows, int64_t cols, Memory kind = Memory::kDevice);
  Buffer copy_of(const Tensor& values);

  Buffer upload(const Tensor& host);
  std::vector<float> download(const Tensor& values);  // fp32

 private:
  std::unique_ptr<Backend> backend_;
  MemoryPool pool_;
  MemoryPool pinned_;
  DType compute_type_;
  std::unique_ptr<Meter> meter_;
};

}  // namespace preftune::inline backend
