#include "base/error.h"
#include "optim/moments.h"

namespace preftune {

std::unique_ptr<Moments> make_quantised_moments(const Parameters&, const Mesh&, Device&, Memory) {
  throw InputError("8-bit AdamW is not built.");
}

}  // namespace preftune
