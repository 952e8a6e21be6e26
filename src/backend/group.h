// Collectives over device tensors, for a group of ranks. All members make the same calls in the same order, with
// contiguous tensors of one size and type, and the same inputs give the same bits.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "tensor/tensor.h"

namespace preftune::inline backend {

class Group {
 public:
  virtual ~Group() = default;

  // Each of these starts a collective that runs beside later operations, which must leave its tensors alone until
  // after finish_all(). `all` has one part like `mine` for every member, in the order of their ranks, and `mine` may be
  // this member's own part of it.
  virtual void start_all_reduce(const Tensor& values) = 0;
  virtual void start_all_gather(const Tensor& all, const Tensor& mine) = 0;
  // mine = the members' sum of its part of `all`. The rest of `all` is left undefined.
  virtual void start_reduce_scatter(const Tensor& mine, const Tensor& all) = 0;
  // Each list has a tensor for every member, and these alone may differ in size. sent[m] goes to the member m, and
  // received[m] comes from it. A member's own two are ignored.
  virtual void start_all_to_all(std::span<const Tensor> received, std::span<const Tensor> sent) = 0;
  virtual void finish_all() = 0;

  void all_reduce(const Tensor& values) {
    start_all_reduce(values);
    finish_all();
  }
  void all_gather(const Tensor& all, const Tensor& mine) {
    start_all_gather(all, mine);
    finish_all();
  }
  void all_to_all(std::span<const Tensor> received, std::span<const Tensor> sent) {
    start_all_to_all(received, sent);
    finish_all();
  }
};

// For an all-to-all of equal parts.
inline std::vector<Tensor> part_for_each_row(const Tensor& parts) {
  std::vector<Tensor> rows;
  rows.reserve(parts.rows);
  for (int64_t row = 0; row < parts.rows; ++row) rows.push_back(parts.slice_rows({row, row + 1}));
  return rows;
}

inline int64_t bytes_for_others(std::span<const Tensor> sent, int rank) {
  int64_t bytes = 0;
  for (const Tensor& part : sent) bytes += part.bytes();
  return bytes - sent[rank].bytes();
}

// What a device's own collective library needs in order to form a group.
struct Rendezvous {
  int rank = 0;
  int size = 1;
  // Gives every member the first member's bytes.
  std::function<void(std::span<std::byte>)> broadcast;
  // Called over and over while the host waits for work that involves other ranks. Throws once that has taken too
  // long. It stays valid for as long as the back end lives.
  std::function<void(std::string_view waiting_in, double seconds)> watch;
  // Its collectives mostly run beside computation, so they should take little of the device.
  bool in_background = false;
};

}  // namespace preftune::inline backend
