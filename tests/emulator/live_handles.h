// The objects behind one kind of the runtime's handles, so that a stale handle is noticed.
#pragma once

#include <map>
#include <memory>
#include <utility>

namespace preftune::emulator {

template <class T>
class LiveHandles {
 public:
  T* add(T value) {
    auto made = std::make_unique<T>(std::move(value));
    T* const handle = made.get();
    objects_.emplace(handle, std::move(made));
    return handle;
  }
  bool contains(T* handle) const { return objects_.contains(handle); }
  // False if it was not alive.
  bool remove(T* handle) { return objects_.erase(handle) == 1; }

 private:
  std::map<T*, std::unique_ptr<T>> objects_;
};

}  // namespace preftune::emulator
