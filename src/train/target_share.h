// A micro-batch's targets whose sources lie on this rank of a context group. The heads see only those, while an
// objective sees whole rows, on every rank alike.
#pragma once

#include <initializer_list>
#include <vector>

#include "data/packing.h"
#include "parallel/communicator.h"

namespace preftune::train {

class TargetShare {
 public:
  // `tokens` are this rank's.
  TargetShare(const data::Targets& all, Range tokens, const parallel::Communicator& group);

  const data::Targets& mine() const { return mine_; }  // Their sources count from this rank's first token.

  // Collective. Each list has a value for each of mine(), and comes to have one for each target.
  void gather(std::initializer_list<std::vector<float>*> lists) const;
  // The reverse.
  std::vector<float> select(const std::vector<float>& of_all) const;

 private:
  const parallel::Communicator* group_;
  size_t count_;
  std::vector<size_t> places_;  // Of mine_, among all.
  data::Targets mine_;
};

}  // namespace preftune::train
