// Turns text into token ids and back, as a Hugging Face `tokenizer.json` with a BPE model prescribes.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace preftune::text {

// The const methods may be called from several threads at once.
class Tokenizer {
 public:
  // Reads tokenizer.json, and the names of special tokens from tokenizer_config.json and special_tokens_map.json.
  explicit Tokenizer(const std::filesystem::path& folder);
  Tokenizer(Tokenizer&&) noexcept;
  Tokenizer& operator=(Tokenizer&&) noexcept;
  ~Tokenizer();

  // Throws InputError on invalid UTF-8.
  std::vector<int32_t> encode(std::string_view text, bool add_special_tokens) const;

  // As `encode` of each. Quicker where a text begins as the one before it does, such as a prompt with another answer.
  std::vector<std::vector<int32_t>> encode_all(std::span<const std::string_view> texts, bool add_special_tokens) const;

  // The result is always valid UTF-8. Ids beyond the vocabulary are skipped.
  std::string decode(std::span<const int32_t> ids, bool skip_special_tokens) const;

  // The largest id plus one.
  int32_t size() const;
  std::optional<int32_t> bos_id() const;
  std::optional<int32_t> eos_id() const;
  std::optional<int32_t> id_of(std::string_view token) const;
  std::optional<std::string_view> token_of(int32_t id) const;  // As tokenizer.json spells it.
  bool is_special(int32_t id) const;

  // "bos_token" -> "<s>", and so on.
  const std::map<std::string, std::string>& special_tokens() const;

 private:
  struct Pipeline;
  std::unique_ptr<const Pipeline> pipeline_;
};

}  // namespace preftune::text
