// Collectives over device tensors, for a group of ranks. All members make the same calls in the same order, with
// contiguous tensors of one size and type, and all get the same bits.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string_view>

#include "tensor/tensor.h"

namespace preftune {

class Group {
 public:
  virtual ~Group() = default;

  // Sums in place. Operations that are run afterwards see the result.
  virtual void all_reduce(const Tensor& values) = 0;

  // `all` has room for every member's `mine`, in the order of their ranks.
  virtual void all_gather(const Tensor& all, const Tensor& mine) = 0;

  // Starts a sum that runs beside later operations. These must leave `values` alone until after finish_all().
  virtual void start_all_reduce(const Tensor& values) = 0;
  virtual void finish_all() = 0;
};

// What a device's own collective library needs in order to form a group.
struct Rendezvous {
  int rank = 0;
  int size = 1;
  // Gives every member the first member's bytes.
  std::function<void(std::span<std::byte>)> broadcast;
  // Called over and over while the host waits for work that involves other ranks. Throws once that has taken too
  // long. It stays valid for as long as the back end lives.
  std::function<void(std::string_view waiting_in, double seconds)> watch;
};

}  // namespace preftune
