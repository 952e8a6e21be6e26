// Tensors whose values tell their place, and the faults that files meet.
#pragma once

#include <gtest/gtest.h>
#include <sys/resource.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <set>
#include <string>
#include <vector>

#include "base/files.h"
#include "base/random.h"
#include "tensor/boxes.h"

namespace preftune {

// A box of a global tensor whose values are small integers, which every floating-point type holds exactly.
class Patch {
 public:
  // With `padding`, the rows are not contiguous.
  Patch(const Box& box, DType dtype, int64_t padding = 0)
      : box_(box),
        memory_(box.rows.size() * (box.cols.size() + padding)),
        view_{memory_.data(), dtype, box.rows.size(), box.cols.size(), box.cols.size() + padding} {}
  Patch(const Patch&) = delete;
  Patch& operator=(const Patch&) = delete;

  const Tensor& view() const { return view_; }

  const Tensor& fill(const std::string& name) {
    std::vector<float> values = expected(name);
    convert_on_host(view_, dense(values));
    return view_;
  }

  bool holds(const std::string& name) const {
    std::vector<float> values(box_.size());
    convert_on_host(dense(values), view_);
    return values == expected(name);
  }

 private:
  Tensor dense(std::vector<float>& values) const {
    return Tensor::dense(values.data(), DType::kFp32, view_.rows, view_.cols);
  }

  std::vector<float> expected(const std::string& name) const {
    const auto seed = static_cast<int64_t>(RandomStream(0).fork(name).bits(0) % 1000);
    std::vector<float> values(box_.size());
    float* value = values.data();
    for (int64_t row = box_.rows.begin; row < box_.rows.end; ++row) {
      for (int64_t col = box_.cols.begin; col < box_.cols.end; ++col) {
        *value++ = static_cast<float>((seed + row * 37 + col) % 251 - 125);
      }
    }
    return values;
  }

  Box box_;
  std::vector<float> memory_;
  Tensor view_;
};

inline bool reads_back(TensorSource& source, const TensorInfo& tensor, const Box& box, DType dtype = DType::kFp32,
                       int64_t padding = 0) {
  const Patch patch(box, dtype, padding);
  source.read(tensor, box, patch.view());
  return patch.holds(tensor.name);
}

inline std::set<std::string> names_in(const std::filesystem::path& folder) {
  std::set<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) names.insert(entry.path().filename());
  return names;
}

inline void flip_bit(const std::filesystem::path& path, int64_t offset) {
  std::fstream file(path, std::ios::binary | std::ios::in | std::ios::out);
  const int byte = file.seekg(offset).get();
  file.seekp(offset).put(static_cast<char>(byte ^ (1 << offset % 8)));
  ASSERT_TRUE(file.flush());
}

// While this lives, no file can grow past `bytes`.
class FullDisk {
 public:
  explicit FullDisk(rlim_t bytes) : handler_(std::signal(SIGXFSZ, SIG_IGN)) {
    EXPECT_EQ(getrlimit(RLIMIT_FSIZE, &before_), 0);
    const rlimit limit{bytes, before_.rlim_max};
    EXPECT_EQ(setrlimit(RLIMIT_FSIZE, &limit), 0);
  }
  FullDisk(const FullDisk&) = delete;
  FullDisk& operator=(const FullDisk&) = delete;
  ~FullDisk() {
    EXPECT_EQ(setrlimit(RLIMIT_FSIZE, &before_), 0);
    EXPECT_NE(std::signal(SIGXFSZ, handler_), SIG_ERR);
  }

 private:
  void (*handler_)(int);
  rlimit before_{};
};

}  // namespace preftune
