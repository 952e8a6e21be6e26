#include "hf/imposed_pipeline.h"

#include <nlohmann/json.hpp>

#include "hf/model_config.h"

namespace preftune::hf {

bool adopt_imposed_pipeline(ModelFiles& files) {
  using Json = nlohmann::json;  // An ordered one would take quadratic time over the vocabulary.
  const char* pattern = family_in(files).imposed_word_pattern;
  if (pattern == nullptr) return false;
  Json tokenizer = Json::parse(files.at(kTokenizerFile), nullptr, /*allow_exceptions=*/false);
  if (!tokenizer.is_object() || !tokenizer["decoder"].is_object() || tokenizer["decoder"]["type"] != "ByteLevel")
    return false;
  const Json normalizer{{"type", "NFC"}};
  const Json words{{"type", "Split"}, {"pattern", {{"Regex", pattern}}}, {"behavior", "Isolated"}, {"invert", false}};
  const Json::json_pointer first_step("/pre_tokenizer/pretokenizers/0");
  if (tokenizer["normalizer"] == normalizer && tokenizer.contains(first_step) && tokenizer[first_step] == words)
    return false;
  const Json bytes{{"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", true}, {"use_regex", false}};
  tokenizer["normalizer"] = normalizer;
  tokenizer["pre_tokenizer"] = {{"type", "Sequence"}, {"pretokenizers", Json::array({words, bytes})}};
  files[kTokenizerFile] = tokenizer.dump();
  return true;
}

}  // namespace preftune::hf
