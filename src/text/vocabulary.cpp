#include "text/vocabulary.h"

#include <functional>
#include <limits>
#include <utility>

#include "base/error.h"

namespace preftune::text {
namespace {

uint32_t hash_of(std::string_view token) { return static_cast<uint32_t>(std::hash<std::string_view>()(token)); }

}  // namespace

size_t Vocabulary::find_slot(std::string_view token, uint32_t hash) const {
  const size_t mask = slots_.size() - 1;
  size_t slot = hash & mask;
  while (slots_[slot].id >= 0 && (slots_[slot].hash != hash || spelling(slots_[slot]) != token)) {
    slot = (slot + 1) & mask;
  }
  return slot;
}

void Vocabulary::add(std::string_view token, int64_t id) {
  if (id < 0 || id >= kIdLimit) {
    throw InputError("the token \"{}\" has id {}, but ids go from 0 to {}", token, id, kIdLimit - 1);
  }
  if (spellings_.size() + token.size() > std::numeric_limits<uint32_t>::max()) {
    throw InputError("the vocabulary takes more than 4 GiB");
  }
  if (2 * count_ >= std::ssize(slots_)) {
    for (const Entry& entry : std::exchange(slots_, std::vector<Entry>(2 * slots_.size()))) {
      if (entry.id >= 0) slots_[find_slot(spelling(entry), entry.hash)] = entry;
    }
  }
  const Entry entry{static_cast<uint32_t>(spellings_.size()), static_cast<uint32_t>(token.size()), hash_of(token),
                    static_cast<int32_t>(id)};
  spellings_ += token;
  Entry& slot = slots_[find_slot(token, entry.hash)];
  if (slot.id < 0) ++count_;
  slot = entry;
  if (id >= end_id()) by_id_.resize(id + 1);
  if (by_id_[id].id >= 0) has_shared_ids_ = true;
  by_id_[id] = entry;
}

std::optional<int32_t> Vocabulary::id_of(std::string_view token) const {
  const int32_t id = slots_[find_slot(token, hash_of(token))].id;
  return id < 0 ? std::nullopt : std::optional(id);
}

std::optional<std::string_view> Vocabulary::token_of(int32_t id) const {
  if (id < 0 || id >= end_id() || by_id_[id].id < 0) return std::nullopt;
  return spelling(by_id_[id]);
}

}  // namespace preftune::text
