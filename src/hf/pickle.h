// Python's pickles, read as data. Nothing is imported or called: a call becomes an object that records its name and
// its arguments. Objects may refer to each other in cycles, so a reader must not follow them without bound.
#pragma once

#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "hf/file_cursor.h"

namespace preftune::hf {

struct PickleObject {
  enum class Kind {
    kNone,
    kInteger,      // Also a bool.
    kOtherNumber,  // A float, or an integer of more than 8 bytes, whose bytes are `text`.
    kText,
    kSequence,      // A tuple or a list.
    kDictionary,    // `items` holds a key, its value, the next key, and so on.
    kGlobal,        // `text` is "module.name".
    kCall,          // Of the global `text`, with the arguments `items`.
    kPersistentId,  // `items` names something that is stored outside the pickle.
  };

  Kind kind = Kind::kNone;
  int64_t integer = 0;
  std::string text;
  std::vector<const PickleObject*> items;
};

class Pickle {
 public:
  // Reads one pickle of protocol 2 to 5, and leaves `in` after it. Throws InputError if it is malformed, too large for
  // a list of tensors, or names a global other than collections.OrderedDict and those that `is_known` accepts.
  Pickle(FileCursor& in, const std::function<bool(const std::string&)>& is_known);
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;

  const PickleObject& root() const { return *root_; }

 private:
  std::deque<PickleObject> objects_;
  const PickleObject* root_;
};

}  // namespace preftune::hf
