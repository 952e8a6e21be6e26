// How the tensors in a model's files become the matrices that a ModelSpec names, and back. Those logical names are
// the ones that PEFT and lora_target_modules use, with a matrix of its own for each expert.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "hf/fused_experts.h"

namespace preftune::hf {

struct WeightMap {
  struct Rename {
    std::string stored;
    std::string logical;
  };

  // Where experts are fused when they are written too. Adapters are, if PEFT would not fuse them by itself. Models are,
  // if transformers would not: each entry of `fused_experts` then has one part, with the name `stored`.
  enum class WrittenFused : uint8_t { kNothing, kAdapters, kModelsAndAdapters };

  // Starts of names, as the family's models are published and as they are written. A logical name is read too.
  std::vector<Rename> prefixes;
  // Other spellings, which are only read: of a name's start, or of any part of it that begins with a dot.
  std::vector<Rename> aliases;
  std::vector<FusedExperts> fused_experts;
  // Starts of the logical names of tensors that are never used, such as a vision tower's, and are written as they were.
  std::vector<std::string> pass_through;
  WrittenFused written_fused = WrittenFused::kNothing;
  // With fused adapters: the end of the name of the routers, whose weight PEFT also adapts as a bare parameter.
  std::string router;

  bool fuses_adapters() const { return written_fused != WrittenFused::kNothing; }
  std::string logical_name(std::string stored) const;
  std::string published_name(std::string logical) const;
  bool passes_through(std::string_view logical) const;

  // The logical tensors that a stored one holds, by name. Throws InputError for fused experts in another shape.
  std::map<std::string, StoredTensor> unpack(const std::string& stored_name, const StoredTensor& tensor) const;
};

}  // namespace preftune::hf
