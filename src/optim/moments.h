// The optimiser's moments for the values that this rank updates, however they are stored.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "params/parameters.h"

namespace preftune::optim {

enum class Moment : uint8_t { kFirst, kSecond };

class Moments {
 public:
  virtual ~Moments() = default;

  // Collective. Does what op::AdamW does, to every stretch. `step` has all but the tensors. Vectors get no decay.
  // Updates count from 1.
  virtual void update(const op::AdamW& step, int64_t number) = 0;

  // Gives one moment of a copy in fp32, on any thread. It may put the values in `scratch`. Empty for a moment
  // that the piece does not have.
  using Copy = std::function<Tensor(Moment moment, std::vector<float>& scratch)>;

  // Copies both moments of some rows of a piece, counted from its first, as they are stored, to stored_bytes() at
  // `host`.
  virtual Copy copy_to(std::byte* host, const params::TensorShard& piece, Range rows) const = 0;
  virtual int64_t stored_bytes(const params::TensorShard& piece, Range rows) const = 0;

  // Takes the moments from fp32 tensors, whatever wrote them. It must not communicate.
  virtual void load(TensorSource& first, TensorSource& second) = 0;
};

// All moments start at zero. Making quantised ones is collective.
std::unique_ptr<Moments> make_fp32_moments(const params::Parameters& parameters, Device& device, Memory memory);
std::unique_ptr<Moments> make_quantised_moments(const params::Parameters& parameters, const parallel::Mesh& mesh,
                                                Device& device, Memory memory);

}  // namespace preftune::optim
