#include "train/target_share.h"

namespace preftune::train {

TargetShare::TargetShare(const data::Targets& all, Range tokens, const parallel::Communicator& group)
    : group_(&group), count_(all.labels.size()) {
  for (size_t i = 0; i < count_; ++i) {
    if (!tokens.contains(all.sources[i])) continue;
    places_.push_back(i);
    mine_.sources.push_back(static_cast<int32_t>(all.sources[i] - tokens.begin));
    mine_.labels.push_back(all.labels[i]);
  }
}

void TargetShare::gather(std::initializer_list<std::vector<float>*> lists) const {
  if (group_->size() == 1) return;
  std::vector<float> all(lists.size() * count_);
  for (size_t first = 0; const std::vector<float>* list : lists) {
    for (size_t i = 0; i < places_.size(); ++i) all[first + places_[i]] = (*list)[i];
    first += count_;
  }
  group_->gather_disjoint(all);
  for (std::span rest(all); std::vector<float>* list : lists) {
    list->assign(rest.data(), rest.data() + count_);
    rest = rest.subspan(count_);
  }
}

std::vector<float> TargetShare::select(const std::vector<float>& of_all) const {
  std::vector<float> values;
  values.reserve(places_.size());
  for (const size_t place : places_) values.push_back(of_all[place]);
  return values;
}

}  // namespace preftune::train
