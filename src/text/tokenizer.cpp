#include "text/tokenizer.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <unordered_set>
#include <utility>

#include "base/error.h"
#include "base/paths.h"
#include "base/range.h"
#include "text/json_input.h"
#include "text/tokenizer_config.h"
#include "text/tokenizer_file.h"

namespace preftune::text {
namespace {

std::filesystem::path find_tokenizer_file(const std::filesystem::path& folder) {
  std::filesystem::path path = folder / "tokenizer.json";
  if (is_missing(path)) {
    throw InputError(
        "{} does not exist. Name a model's folder; if it has only tokenizer.model or vocab.json, load and save its "
        "tokenizer once with transformers.",
        path.string());
  }
  return path;
}

// What lies between the added tokens that are sought before normalization. Its ids depend on nothing around it.
struct Stretch {
  std::string_view text;
  bool starts_input;
  const std::vector<int32_t>* ids;
  Range place;  // In `ids`.
};

}  // namespace

struct Tokenizer::Pipeline {
  explicit Pipeline(const std::filesystem::path& folder)
      : file(read_tokenizer_file(find_tokenizer_file(folder), read_declared_tokens(folder))),
        special_tokens(read_special_tokens(folder)) {
    std::vector<AddedToken> raw;
    std::vector<AddedToken> normalized;
    for (AddedToken& token : file.added_tokens) {
      added.add(token.content, token.id);
      if (token.special) special_ids.insert(token.id);
      if (token.normalized) apply_steps(file.normalizers, token.content);
      added_spellings.add(token.content, token.id);
      (token.normalized ? normalized : raw).push_back(token);
    }
    raw_finder = AddedTokenFinder(std::move(raw));
    normalized_finder = AddedTokenFinder(std::move(normalized));
    for (const auto& [role, token] : special_tokens) {
      if (const std::optional<int32_t> id = id_of(token)) special_ids.insert(*id);
    }
  }

  std::optional<int32_t> id_of(std::string_view token) const {
    const std::optional<int32_t> id = added.id_of(token);
    return id ? id : file.model.vocabulary().id_of(token);
  }

  std::optional<int32_t> id_of_role(const std::string& role) const {
    const auto found = special_tokens.find(role);
    return found == special_tokens.end() ? std::nullopt : id_of(found->second);
  }

  void encode_stretch(std::string text, bool starts_input, std::vector<int32_t>& ids) const {
    apply_steps(file.normalizers, text);
    for (const auto& segment : normalized_finder.split(text)) {
      if (segment.id != AddedTokenFinder::kPlainText) {
        ids.push_back(segment.id);
        continue;
      }
      Words words = {{std::string(segment.text), starts_input && segment.text.data() == text.data()}};
      apply_steps(file.pre_tokenizers, words);
      for (const Word& word : words) file.model.encode(word.text, ids);
    }
  }

  // Appends to `ids`. A stretch that is the same as its counterpart in `earlier` is copied.
  std::vector<Stretch> encode_text(std::string_view text, const std::vector<Stretch>& earlier,
                                   std::vector<int32_t>& ids) const {
    if (const size_t at = find_invalid_utf8(text); at != std::string_view::npos) {
      throw InputError("the text is not valid UTF-8 at byte {}. Convert it to UTF-8.", at + 1);
    }
    std::vector<Stretch> stretches;
    for (const auto& segment : raw_finder.split(text)) {
      if (segment.id != AddedTokenFinder::kPlainText) {
        ids.push_back(segment.id);
        continue;
      }
      const bool starts_input = segment.text.data() == text.data();
      const int64_t begin = std::ssize(ids);
      const Stretch* same = stretches.size() < earlier.size() ? &earlier[stretches.size()] : nullptr;
      if (same != nullptr && same->starts_input == starts_input && same->text == segment.text) {
        ids.insert(ids.end(), same->ids->begin() + same->place.begin, same->ids->begin() + same->place.end);
      } else {
        encode_stretch(std::string(segment.text), starts_input, ids);
      }
      stretches.push_back({segment.text, starts_input, &ids, {begin, std::ssize(ids)}});
    }
    return stretches;
  }

  TokenizerFile file;
  std::map<std::string, std::string> special_tokens;
  Vocabulary added;            // As the file spells them.
  Vocabulary added_spellings;  // As they are sought and decoded, which may be normalized.
  std::unordered_set<int32_t> special_ids;
  AddedTokenFinder raw_finder;
  AddedTokenFinder normalized_finder;
};

Tokenizer::Tokenizer(const std::filesystem::path& folder) : pipeline_(std::make_unique<Pipeline>(folder)) {}
Tokenizer::Tokenizer(Tokenizer&&) noexcept = default;
Tokenizer& Tokenizer::operator=(Tokenizer&&) noexcept = default;
Tokenizer::~Tokenizer() = default;

std::vector<int32_t> Tokenizer::encode(std::string_view text, bool add_special_tokens) const {
  return std::move(encode_all({&text, 1}, add_special_tokens).front());
}

std::vector<std::vector<int32_t>> Tokenizer::encode_all(std::span<const std::string_view> texts,
                                                        bool add_special_tokens) const {
  std::vector<std::vector<int32_t>> encoded(texts.size());
  std::vector<Stretch> stretches;
  for (size_t i = 0; i < texts.size(); ++i) {
    std::vector<int32_t>& ids = encoded[i];
    if (add_special_tokens) ids = pipeline_->file.prefix;
    stretches = pipeline_->encode_text(texts[i], stretches, ids);
    if (add_special_tokens) ids.insert(ids.end(), pipeline_->file.suffix.begin(), pipeline_->file.suffix.end());
  }
  return encoded;
}

std::string Tokenizer::decode(std::span<const int32_t> ids, bool skip_special_tokens) const {
  Spellings tokens;
  for (const int32_t id : ids) {
    if (skip_special_tokens && is_special(id)) continue;
    if (const std::optional<std::string_view> spelling = token_of(id)) tokens.emplace_back(*spelling);
  }
  apply_steps(pipeline_->file.decoders, tokens);  // The last of them joins the tokens.
  return std::move(tokens.front());
}

std::optional<std::string_view> Tokenizer::token_of(int32_t id) const {
  const std::optional<std::string_view> added = pipeline_->added_spellings.token_of(id);
  return added ? added : pipeline_->file.model.vocabulary().token_of(id);
}

int32_t Tokenizer::size() const {
  return std::max(pipeline_->added.end_id(), pipeline_->file.model.vocabulary().end_id());
}

std::optional<int32_t> Tokenizer::bos_id() const { return pipeline_->id_of_role("bos_token"); }
std::optional<int32_t> Tokenizer::eos_id() const { return pipeline_->id_of_role("eos_token"); }
std::optional<int32_t> Tokenizer::id_of(std::string_view token) const { return pipeline_->id_of(token); }
bool Tokenizer::is_special(int32_t id) const { return pipeline_->special_ids.contains(id); }
const std::map<std::string, std::string>& Tokenizer::special_tokens() const { return pipeline_->special_tokens; }

}  // namespace preftune::text
