// Operations as strings of bytes, which are equal only if the operations are, argument for argument.
#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <string>
#include <type_traits>

namespace preftune::cuda {

// In an unevaluated list of initialisers, it stands for a field of any type.
struct AnyField {
  template <class T>
  operator T() const;
};

template <class Aggregate, class... Fields>
constexpr size_t count_fields() {
  if constexpr (requires { Aggregate{Fields{}..., AnyField{}}; }) {
    return count_fields<Aggregate, Fields..., AnyField>();
  } else {
    return sizeof...(Fields);
  }
}

// Goes field by field, since padding may hold anything. So a field that an operation gains cannot be forgotten.
class Signature {
 public:
  template <class... Values>
  void add(const Values&... values) {
    (add_one(values), ...);
  }

  const std::string& bytes() const { return bytes_; }

 private:
  template <class T>
  void add_one(const std::span<T>& values) {
    add(values.size());
    for (const T& value : values) add(value);
  }

  template <class T, size_t N>
  void add_one(const std::array<T, N>& values) {
    for (const T& value : values) add(value);
  }

  template <class T>
  void add_one(const T& value) {
    if constexpr (std::is_scalar_v<T>) {
      bytes_.append(reinterpret_cast<const char*>(&value), sizeof(T));  // NOLINT(bugprone-sizeof-expression)
    } else if constexpr (constexpr size_t kFields = count_fields<T>(); kFields == 1) {
      const auto& [a] = value;
      add(a);
    } else if constexpr (kFields == 2) {
      const auto& [a, b] = value;
      add(a, b);
    } else if constexpr (kFields == 3) {
      const auto& [a, b, c] = value;
      add(a, b, c);
    } else if constexpr (kFields == 4) {
      const auto& [a, b, c, d] = value;
      add(a, b, c, d);
    } else if constexpr (kFields == 5) {
      const auto& [a, b, c, d, e] = value;
      add(a, b, c, d, e);
    } else if constexpr (kFields == 6) {
      const auto& [a, b, c, d, e, f] = value;
      add(a, b, c, d, e, f);
    } else if constexpr (kFields == 7) {
      const auto& [a, b, c, d, e, f, g] = value;
      add(a, b, c, d, e, f, g);
    } else if constexpr (kFields == 8) {
      const auto& [a, b, c, d, e, f, g, h] = value;
      add(a, b, c, d, e, f, g, h);
    } else if constexpr (kFields == 9) {
      const auto& [a, b, c, d, e, f, g, h, i] = value;
      add(a, b, c, d, e, f, g, h, i);
    } else {
      const auto& [a, b, c, d, e, f, g, h, i, j] = value;
      add(a, b, c, d, e, f, g, h, i, j);
    }
  }

  std::string bytes_;
};

}  // namespace preftune::cuda
