// One safetensors file: the length of a JSON header, the header, then each tensor's values with no gaps.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "hf/stored_tensor.h"
#include "tensor/tensor_source.h"

namespace preftune::hf {

class SafetensorsFile {
 public:
  struct Entry {
    std::string type;            // As the header spells it.
    std::optional<DType> dtype;  // Empty for the types that we cannot read, which are harmless until they are needed.
    std::vector<int64_t> shape;
    int64_t elements = 0;
    Range bytes;  // From the end of the header.
  };

  // Checks the header against the file. Throws InputError.
  explicit SafetensorsFile(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return file_->path(); }
  const std::map<std::string, Entry>& entries() const { return entries_; }

  // Both are for a tensor in entries(). The second is as TensorSource::read.
  StoredTensor stored(const std::string& name) const;
  void read(const TensorInfo& tensor, const Box& box, const Tensor& to) const;

 private:
  std::string read_header() const;
  void check_offsets() const;

  std::shared_ptr<const io::File> file_;
  int64_t data_start_ = 0;
  std::map<std::string, Entry> entries_;
};

// All that precedes the values of `tensors`, when they follow in this order.
std::string safetensors_header(std::span<const TensorInfo> tensors, DType dtype);

}  // namespace preftune::hf
