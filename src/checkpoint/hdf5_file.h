// The part of HDF5 that checkpoints use: checksummed matrices, and text attributes. Any thread may call it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "base/error.h"
#include "tensor/tensor_source.h"

namespace preftune::checkpoint {

// The message is the bare cause. The caller knows what was being done, and what the user can do about it.
class Hdf5Error : public Error {
 public:
  using Error::Error;
};

class Hdf5File {
 public:
  enum class Mode { kRead, kCreate };

  Hdf5File(const std::filesystem::path& path, Mode mode);
  Hdf5File(const Hdf5File&) = delete;
  Hdf5File& operator=(const Hdf5File&) = delete;
  ~Hdf5File();

  void set_attribute(const std::string& object, const char* name, const std::string& text);
  std::string attribute(const std::string& object, const char* name) const;

  // Makes the dataset, and the groups above it. `values` is not empty.
  void write(const std::string& dataset, const Tensor& values);

  // `to` is dense, and has the type in which the dataset was written.
  void read(const std::string& dataset, const Box& box, const Tensor& to) const;

  // A file that was written is whole only if this returns.
  void close();

 private:
  int64_t id_;
};

}  // namespace preftune::checkpoint
