// AdamW's two moments for the values that this rank updates, however they are stored.
#pragma once

#include <memory>
#include <vector>

#include "params/parameters.h"

namespace preftune {

enum class Moment : uint8_t { kFirst, kSecond };

class Moments {
 public:
  virtual ~Moments() = default;

  // Collective. Does what op::AdamW does, to every stretch. `step` has all but the tensors. Vectors get no decay.
  // Updates count from 1.
  virtual void update(const op::AdamW& step, int64_t number) = 0;

  // Some rows of a piece, counted from its first, in fp32 on the host.
  virtual std::vector<float> read(Moment moment, const Piece& piece, Range rows) const = 0;

  // Takes the moments from fp32 tensors, whatever wrote them. It must not communicate.
  virtual void load(TensorSource& first, TensorSource& second) = 0;
};

// Both start at zero. The second is collective.
std::unique_ptr<Moments> make_fp32_moments(const Parameters& parameters, Device& device, Memory memory);
std::unique_ptr<Moments> make_quantised_moments(const Parameters& parameters, const Mesh& mesh, Device& device,
                                                Memory memory);

}  // namespace preftune
