// Reads tokenizer.json into the parts of a tokenizer, and refuses by name any part that is not supported.
#pragma once

#include <cstdint>
#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "text/added_tokens.h"
#include "text/bpe.h"
#include "text/steps.h"

namespace preftune::text {

struct TokenizerFile {
  Bpe model;
  std::vector<AddedToken> added_tokens;
  Steps<std::string> normalizers;
  Steps<Words> pre_tokenizers;
  Steps<Spellings> decoders;
  // What the post-processors put around a text.
  std::vector<int32_t> prefix;
  std::vector<int32_t> suffix;
};

// `declared` are further added tokens, of which those count that the file lacks.
TokenizerFile read_tokenizer_file(const std::filesystem::path& path, const nlohmann::json& declared);

}  // namespace preftune::text
