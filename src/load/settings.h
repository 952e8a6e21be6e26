// Which model the user has named, and how it is to be tuned.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <string_view>

#include "hf/adapter.h"
#include "tensor/weight_format.h"

namespace preftune::load {

struct LoraSettings {
  bool enabled = false;
  std::string model_dir;        // An adapter to go on with.
  hf::AdapterConfig asked;      // For a new adapter. No targets means the family's own.
  std::set<std::string> given;  // The options behind `asked` that the user has changed.
};

inline constexpr std::array kFormatKeys{"load_in_4bit", "bnb_4bit_use_double_quant", "load_in_8bit"};

// The value that one of those options has where they ask for this format.
inline bool format_sets(WeightFormat format, std::string_view key) {
  if (key == "load_in_8bit") return format == WeightFormat::kInt8;
  return format == WeightFormat::kNf4Double || (format == WeightFormat::kNf4 && key == "load_in_4bit");
}

// What the trunk of a model feeds.
enum class Heads : uint8_t { kTokens, kReward, kTokensAndValue };

struct ModelSettings {
  std::string name_or_path;
  std::string revision;
  std::string tokenizer_name_or_path;  // Empty: the model's own.
  std::filesystem::path chat_template;
  std::string template_variables;                     // A JSON object, or empty.
  std::map<std::string, std::string> special_tokens;  // "pad_token" -> "<pad>", in place of the tokenizer's.
  bool may_be_checkpoint = false;                     // As against a model folder or an adapter.
  bool random_init = false;
  uint64_t seed = 0;
  LoraSettings lora;
  WeightFormat format = WeightFormat::kFloat;  // What load_in_4bit, its double quantisation and load_in_8bit ask for.
  std::set<std::string> given_format_keys;     // Those of the three options that the user has set, to either value.
  bool training = false;
  bool dropout = false;            // LoRA's.
  bool dropout_was_asked = false;  // And is not just the objective's default.
  double residual_dropout = 0;
  Heads heads = Heads::kTokens;
};

}  // namespace preftune::load
