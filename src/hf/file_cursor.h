// Reads the small fields of a file of weights one after another, and refuses to leave the part that it was given.
#pragma once

#include <algorithm>
#include <cstring>
#include <string>

#include "hf/stored_tensor.h"

namespace preftune::hf {

class FileCursor {
 public:
  FileCursor(const io::File& file, Range part) : file_(file), rest_(part) {
    if (part.begin < 0 || part.end < part.begin || part.end > file.size()) fail_short();
  }

  const io::File& file() const { return file_; }
  int64_t position() const { return rest_.begin; }
  int64_t left() const { return rest_.size(); }

  // Returns where the skipped bytes lie in the file.
  Range skip(int64_t count) {
    if (count < 0 || count > left()) fail_short();
    rest_.begin += count;
    return {rest_.begin - count, rest_.begin};
  }

  std::string text(int64_t count) {
    constexpr int64_t kReadAhead = 4096;
    const Range wanted = skip(count);
    if (wanted.end > held_start_ + std::ssize(held_)) {
      held_start_ = wanted.begin;
      held_.resize(count + std::min(kReadAhead, left()));
      file_.read(held_start_, held_.data(), std::ssize(held_));
    }
    return held_.substr(wanted.begin - held_start_, count);
  }

  // Little-endian.
  template <class Integer>
  int64_t number() {
    Integer value = 0;
    std::memcpy(&value, text(sizeof value).data(), sizeof value);
    return value;
  }

  [[noreturn]] void fail(const std::string& fault) const { throw damaged_weights(file_.path(), fault); }

 private:
  [[noreturn]] void fail_short() const { fail("is truncated, or gives a wrong length or offset"); }

  const io::File& file_;
  Range rest_;
  std::string held_;
  int64_t held_start_ = 0;
};

}  // namespace preftune::hf
