// What a checkpoint holds besides its tensors.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "hf/model_files.h"
#include "tensor/dtype.h"

namespace preftune::checkpoint {

// The section that holds the model. The trainer names the others.
inline constexpr const char* kWeightsSection = "weights";

struct CheckpointState {
  int64_t step = 0;
  DType save_dtype = DType::kFp32;  // The default type of the merged model.
  hf::ModelFiles model_files;
  std::map<std::string, std::string> notes;  // The trainer's own values, in UTF-8. They are readable in the manifest.

  bool operator==(const CheckpointState&) const = default;
};

}  // namespace preftune::checkpoint
