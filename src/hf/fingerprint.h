// A hash of every value of a model's weights. It depends on the tensors' names, shapes and values, and not on the
// files' format, on how they are sharded, or on the type that holds the values.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "hf/model_weights.h"

namespace preftune::hf {

// Reading a large model takes minutes, so ranks and their threads divide the tensors, and the result is kept in the
// user's cache for as long as the files stay untouched.
class WeightsFingerprint {
 public:
  // `tied_head` names a tensor that is left out, because a folder may or may not store that copy of the embedding.
  WeightsFingerprint(ModelWeights& weights, const std::string& tied_head);

  std::optional<std::string> cached() const;
  // One of `parts` shares of the work.
  std::string hash_part(int part, int parts) const;
  // Puts all the parts together, in any order, and caches the result.
  std::string combine(const std::vector<std::string>& parts) const;

  // All three, for a process that is alone.
  std::string compute() const;

 private:
  ModelWeights& weights_;
  std::vector<TensorInfo> tensors_;
  std::filesystem::path cache_file_;  // Empty if the result may not be cached.
};

// The same hash of a few small tensors, such as an adapter's.
std::string fingerprint_of_tensors(TensorSource& source, const std::vector<TensorInfo>& tensors);

}  // namespace preftune::hf
