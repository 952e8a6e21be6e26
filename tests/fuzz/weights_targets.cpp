#include <array>
#include <bit>
#include <cstring>
#include <vector>

#include "fuzz/input.h"
#include "fuzz/targets.h"
#include "hf/model_weights.h"
#include "tensor/boxes.h"

namespace preftune::fuzz {
namespace {

// A view that repeats its values may be far larger than its file, so this reads two corners and not the whole.
void read_corners(hf::ModelWeights& weights, const TensorInfo& tensor) {
  constexpr int64_t kSide = 8;
  const Box all = whole(tensor);
  for (const Box& corner :
       {Box{{0, kSide}, {0, kSide}}, Box{{all.rows.end - kSide, all.rows.end}, {all.cols.end - kSide, all.cols.end}}}) {
    const Box box = intersect(all, corner);
    std::vector<float> values(box.size());
    weights.read(tensor, box, Tensor::dense(values.data(), DType::kFp32, box.rows.size(), box.cols.size()));
  }
}

// A model asks only for the tensors that it has, so one of an unreadable type does not refuse the file.
void read_weights(const TemporaryFolder& folder) {
  hf::ModelWeights weights(folder.path());
  for (const TensorInfo& tensor : weights.tensors()) {
    if (!lies_in(tensor, {})) continue;
    try {
      read_corners(weights, tensor);
    } catch (const InputError& refusal) {
      // Only that refusal names the tensor. A message ends at a null character.
      const std::string naming = fmt::format(": {}", (tensor.name + " has the type").c_str());
      require(std::strstr(refusal.what(), naming.c_str()) != nullptr, "a listed tensor lies inside its file");
    }
  }
}

}  // namespace

void run_safetensors(std::string_view input) {
  const TemporaryFolder folder;
  if (input.starts_with('{')) {
    const std::string_view header = take_part(input);
    const std::string_view index = take_part(input);
    const auto length = std::bit_cast<std::array<char, sizeof(uint64_t)>>(uint64_t{header.size()});
    put_file(folder, index.empty() ? hf::kWeightsFile : "shard",
             std::string(length.begin(), length.end()).append(header).append(input));
    if (!index.empty()) put_file(folder, hf::kWeightsIndexFile, index);
  } else {
    put_file(folder, hf::kWeightsFile, input);
  }
  read_weights(folder);
}

void run_torch(std::string_view input) {
  const TemporaryFolder folder;
  put_file(folder, "pytorch_model.bin", input);
  read_weights(folder);
}

}  // namespace preftune::fuzz
