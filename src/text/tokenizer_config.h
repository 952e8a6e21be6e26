// What the files beside tokenizer.json say: the roles of special tokens, and the chat template.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>

namespace preftune::text {

// For each of a tokenizer's files. A vocabulary of 256,000 tokens, with its merges, takes about 35 MB.
inline constexpr int64_t kMaxTokenizerFileBytes = 256 << 20;

// "bos_token" -> "<s>", and so on. Empty if the folder names none.
std::map<std::string, std::string> read_special_tokens(const std::filesystem::path& folder);

struct TemplateSource {
  std::string text;
  std::string origin;
};

// Of several named templates, this is the one called "default".
std::optional<TemplateSource> read_chat_template(const std::filesystem::path& folder);
std::optional<TemplateSource> read_tool_use_template(const std::filesystem::path& folder);

// The entries of "added_tokens_decoder" in the order of their ids, spelt as tokenizer.json's "added_tokens" are.
nlohmann::json read_declared_tokens(const std::filesystem::path& folder);

}  // namespace preftune::text
