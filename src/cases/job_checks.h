// Turns the operations of a job's dry run into checks: each distinct one, at its own widths, types and options, and at
// a few uneven numbers of tokens.
#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "cases/check.h"
#include "cases/large_product.h"

namespace preftune::cases {

class JobChecks {
 public:
  // Reads only the operation's shapes.
  void add(const Operation& operation);

  // A forward pass comes before its backward pass, and products come last, because those checks rely on the others.
  std::vector<Check> checks() const;

 private:
  class Collector;

  std::map<std::pair<size_t, std::string>, Case> cases_;  // By the operation's place in `Operation`, and by name.
  std::map<ProductShape, int64_t> most_tokens_;
};

}  // namespace preftune::cases
