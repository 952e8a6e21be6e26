#include "text/tokenizer_file.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "base/error.h"
#include "text/json_input.h"
#include "text/tokenizer_config.h"

namespace preftune::text {
namespace {

using Json = nlohmann::json;

constexpr size_t kMaxSteps = 256;         // Of each kind.
constexpr size_t kMaxWrappingIds = 1024;  // That one post-processor adds.

// Builds the document, except that model.vocab and model.merges, nearly all of the file, go straight into their tables.
class Reader final : public nlohmann::json_sax<Json> {
 public:
  Reader(Json& document, Vocabulary& vocabulary, MergeList& merges)
      : document_(document), vocabulary_(vocabulary), merges_(merges) {}

  bool null() override { return scalar(nullptr); }
  bool boolean(bool value) override { return scalar(value); }
  bool number_integer(int64_t value) override { return scalar(value); }
  bool number_float(double value, const std::string& /*spelling*/) override { return scalar(value); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool start_object(size_t /*size*/) override { return open(Json::value_t::object); }
  bool start_array(size_t /*size*/) override { return open(Json::value_t::array); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }

  bool key(std::string& name) override {
    key_ = name;
    return true;
  }

  bool number_unsigned(uint64_t value) override {
    if (table_ != Table::kVocabulary) return scalar(value);
    vocabulary_.add(key_, static_cast<int64_t>(value));
    return true;
  }

  bool string(std::string& value) override {
    if (table_ == Table::kMergePair) {
      merges_.add_half(value);
    } else if (table_ != Table::kMerges) {
      return scalar(value);
    } else if (!value.starts_with("#version")) {
      const size_t space = value.find(' ');
      if (space == std::string::npos) refuse_entry();
      merges_.add_half(std::string_view(value).substr(0, space));
      merges_.add_half(std::string_view(value).substr(space + 1));
    }
    return true;
  }

  bool parse_error(size_t /*offset*/, const std::string& /*token*/, const Json::exception& error) override {
    throw InputError("not valid JSON ({}). Fetch or copy the file again.", error.what());
  }

 private:
  enum class Table { kNone, kVocabulary, kMerges, kMergePair };

  [[noreturn]] void refuse_entry() const {
    if (table_ == Table::kVocabulary) throw InputError("the id of the token \"{}\" is not a natural number", key_);
    throw InputError("merge {} is not a pair of tokens", (table_ == Table::kMerges ? merges_.size() : pair_) + 1);
  }

  Json& place(Json value) {
    if (table_ != Table::kNone) refuse_entry();
    if (open_.empty()) return document_ = std::move(value);
    Json& parent = *open_.back();
    return parent.is_array() ? parent.emplace_back(std::move(value)) : parent[key_] = std::move(value);
  }

  bool scalar(Json value) {
    place(std::move(value));
    return true;
  }

  bool open(Json::value_t type) {
    if (table_ == Table::kMerges && type == Json::value_t::array) {
      table_ = Table::kMergePair;
      pair_ = merges_.size();
      return true;
    }
    if (open_.size() == kMaxModelJsonDepth) throw InputError("nested more than {} deep", kMaxModelJsonDepth);
    open_.push_back(&place(type));
    if (open_.size() == 2) in_model_ = key_ == "model";
    if (open_.size() == 3 && in_model_) {
      if (key_ == "vocab" && type == Json::value_t::object) table_ = Table::kVocabulary;
      if (key_ == "merges" && type == Json::value_t::array) table_ = Table::kMerges;
    }
    return true;
  }

  bool close() {
    if (table_ == Table::kMergePair) {
      if (merges_.halves() != 2 * pair_ + 2) refuse_entry();
      table_ = Table::kMerges;
    } else {
      table_ = Table::kNone;
      open_.pop_back();
    }
    return true;
  }

  Json& document_;
  Vocabulary& vocabulary_;
  MergeList& merges_;
  std::vector<Json*> open_;
  std::string key_;
  bool in_model_ = false;
  Table table_ = Table::kNone;
  size_t pair_ = 0;  // The rank of the merge being read.
};

[[noreturn]] void refuse(std::string_view part, std::string_view name) {
  throw InputError("the {} \"{}\" is not supported. docs/tokenizers.md lists what is.", part, name);
}

bool has(const Json& object, const char* key) { return object.contains(key) && !object[key].is_null(); }
bool flag(const Json& object, const char* key, bool absent) {
  return has(object, key) ? object[key].get<bool>() : absent;
}
std::string text(const Json& object, const char* key) { return object.at(key).get<std::string>(); }

std::string character(const Json& object, const char* key) {
  std::string value = text(object, key);
  if (count_characters(value) != 1) throw InputError("\"{}\" must be one character, not \"{}\"", key, value);
  return value;
}

void gather_steps(const Json& step, const char* list, std::vector<const Json*>& steps) {
  if (text(step, "type") == "Sequence") {
    for (const Json& member : step.at(list)) gather_steps(member, list, steps);
    return;
  }
  if (steps.size() == kMaxSteps) throw InputError("it has more than {} {}", kMaxSteps, list);
  steps.push_back(&step);
}

// The steps in the section `name`, with each Sequence replaced by the steps in its list.
std::vector<const Json*> flatten(const Json& document, const char* name, const char* list) {
  std::vector<const Json*> steps;
  if (has(document, name)) gather_steps(document[name], list, steps);
  return steps;
}

Pattern read_pattern(const Json& step) {
  const Json& pattern = step.at("pattern");
  return has(pattern, "Regex") ? Pattern::regex(text(pattern, "Regex")) : Pattern::literal(text(pattern, "String"));
}

SplitBehavior read_behavior(const Json& step) {
  const std::string name = step.value("behavior", "Isolated");
  if (name == "Removed") return SplitBehavior::kRemoved;
  if (name == "Isolated") return SplitBehavior::kIsolated;
  if (name == "MergedWithPrevious") return SplitBehavior::kMergedWithPrevious;
  if (name == "MergedWithNext") return SplitBehavior::kMergedWithNext;
  if (name == "Contiguous") return SplitBehavior::kContiguous;
  refuse("split behavior", name);
}

PrependScheme read_prepend_scheme(const Json& step) {
  const std::string name = step.value("prepend_scheme", "always");
  if (name == "never" || !flag(step, "add_prefix_space", true)) return PrependScheme::kNever;
  if (name == "first") return PrependScheme::kFirst;
  if (name == "always") return PrependScheme::kAlways;
  refuse("prepend_scheme", name);
}

Normalizer read_normalizer(const Json& step) {
  const std::string type = text(step, "type");
  if (type == "NFC") return unicode_normalizer(NormalForm::kNfc);
  if (type == "NFD") return unicode_normalizer(NormalForm::kNfd);
  if (type == "NFKC") return unicode_normalizer(NormalForm::kNfkc);
  if (type == "NFKD") return unicode_normalizer(NormalForm::kNfkd);
  if (type == "Lowercase") return lowercase_normalizer();
  if (type == "Prepend") return prepend_normalizer(text(step, "prepend"));
  if (type == "Replace") return replace_normalizer(read_pattern(step), text(step, "content"));
  if (type == "Strip") return strip_normalizer(flag(step, "strip_left", true), flag(step, "strip_right", true));
  if (type == "StripAccents") return replace_normalizer(Pattern::regex(R"(\p{M})"), "");
  refuse("normalizer", type);
}

PreTokenizer read_pre_tokenizer(const Json& step) {
  using enum SplitBehavior;
  const std::string type = text(step, "type");
  if (type == "ByteLevel") {
    return byte_level_pre_tokenizer(flag(step, "add_prefix_space", true), flag(step, "use_regex", true));
  }
  if (type == "Metaspace") {
    return metaspace_pre_tokenizer(character(step, "replacement"), read_prepend_scheme(step),
                                   flag(step, "split", true));
  }
  if (type == "Split") return split_pre_tokenizer(read_pattern(step), read_behavior(step), flag(step, "invert", false));
  if (type == "Digits") {
    const bool individual = flag(step, "individual_digits", false);
    return split_pre_tokenizer(Pattern::regex(R"(\p{N})"), individual ? kIsolated : kContiguous);
  }
  if (type == "Punctuation") return split_pre_tokenizer(Pattern::regex(R"([\p{P}$+<=>^`|~])"), read_behavior(step));
  if (type == "Whitespace") {
    return split_pre_tokenizer(Pattern::regex(R"([\w\p{Join_Control}]+|[^\w\p{Join_Control}\s]+)"), kRemoved, true);
  }
  if (type == "WhitespaceSplit") return split_pre_tokenizer(Pattern::regex(R"(\s)"), kRemoved);
  if (type == "CharDelimiterSplit")
    return split_pre_tokenizer(Pattern::literal(character(step, "delimiter")), kRemoved);
  refuse("pre-tokenizer", type);
}

Decoder read_decoder(const Json& step) {
  const std::string type = text(step, "type");
  if (type == "ByteLevel") return byte_level_decoder();
  if (type == "ByteFallback") return byte_fallback_decoder();
  if (type == "Fuse") return join_decoder("");
  if (type == "Replace") return replace_decoder(read_pattern(step), text(step, "content"));
  if (type == "Metaspace") return metaspace_decoder(character(step, "replacement"), read_prepend_scheme(step));
  if (type == "Strip") {
    const auto count = [&](const char* key) {
      const int64_t value = exact_integer(step.at(key));
      if (value < 0) throw InputError("a Strip decoder's \"{}\" is negative", key);
      return static_cast<size_t>(value);
    };
    return strip_decoder(character(step, "content"), count("start"), count("stop"));
  }
  refuse("decoder", type);
}

int32_t read_id(const Json& id) {
  if (!id.is_number_unsigned() || id.get<uint64_t>() >= Vocabulary::kIdLimit) {
    throw InputError("the post-processor adds {}, which is not a token id", id.dump());
  }
  return id.get<int32_t>();
}

void add_post_processor(const Json& step, TokenizerFile& file) {
  const std::string type = text(step, "type");
  std::vector<int32_t> before;
  std::vector<int32_t> after;
  if (type == "TemplateProcessing") {
    int texts = 0;
    for (const Json& piece : step.at("single")) {
      if (piece.contains("Sequence")) {
        ++texts;
        continue;
      }
      const Json& token = step.at("special_tokens").at(text(piece.at("SpecialToken"), "id"));
      for (const Json& id : token.at("ids")) (texts == 0 ? before : after).push_back(read_id(id));
      if (before.size() + after.size() > kMaxWrappingIds) {
        throw InputError("the post-processor adds more than {} tokens", kMaxWrappingIds);
      }
    }
    if (texts != 1) throw InputError("the post-processor's \"single\" must hold the text once, not {} times", texts);
  } else if (type == "RobertaProcessing" || type == "BertProcessing") {
    before.push_back(read_id(step.at("cls").at(1)));
    after.push_back(read_id(step.at("sep").at(1)));
  } else if (type != "ByteLevel") {  // That one only adjusts offsets.
    refuse("post-processor", type);
  }
  file.prefix.insert(file.prefix.begin(), before.begin(), before.end());
  file.suffix.insert(file.suffix.end(), after.begin(), after.end());
}

BpeOptions read_model_options(const Json& model) {
  // Old files do not name the model's type.
  const std::string type = model.value("type", model.contains("merges") ? "BPE" : "without merges");
  if (type != "BPE") refuse("model", type);
  if (!model.at("vocab").is_object() || !model.at("merges").is_array()) {
    throw InputError("the model's \"vocab\" must be an object, and its \"merges\" a list");
  }
  if (has(model, "dropout") && model["dropout"].get<double>() != 0) refuse("BPE option", "dropout");
  for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (has(model, affix) && !text(model, affix).empty()) refuse("BPE option", affix);
  }
  return {.unknown_token = has(model, "unk_token") ? std::optional(text(model, "unk_token")) : std::nullopt,
          .fuse_unknown = flag(model, "fuse_unk", false),
          .byte_fallback = flag(model, "byte_fallback", false),
          .ignore_merges = flag(model, "ignore_merges", false)};
}

// Hugging Face's tokenizers disregards the ids written here: a token has its id in the model, or else the next one.
std::vector<AddedToken> read_added_tokens(const Json& list, const Vocabulary& vocabulary) {
  std::vector<AddedToken> tokens;
  std::unordered_map<std::string, size_t> positions;
  int32_t next_id = vocabulary.count();
  for (const Json& entry : list) {
    const bool special = flag(entry, "special", false);
    AddedToken token{.content = text(entry, "content"),
                     .special = special,
                     .normalized = flag(entry, "normalized", !special),
                     .single_word = flag(entry, "single_word", false),
                     .lstrip = flag(entry, "lstrip", false),
                     .rstrip = flag(entry, "rstrip", false)};
    if (token.content.empty()) continue;
    const auto [position, is_new] = positions.emplace(token.content, tokens.size());
    if (is_new) tokens.push_back({.id = vocabulary.id_of(token.content).value_or(next_id)});
    token.id = tokens[position->second].id;
    next_id = std::max(next_id, token.id + 1);
    tokens[position->second] = std::move(token);
  }
  return tokens;
}

TokenizerFile parse(const std::string& source, const Json& declared) {
  Json document;
  Vocabulary vocabulary;
  MergeList merges;
  Reader reader(document, vocabulary, merges);
  require(Json::sax_parse(source, &reader), "the reader throws on what it cannot take");

  BpeOptions options = read_model_options(document.at("model"));
  TokenizerFile file{.model = Bpe(std::move(vocabulary), merges, std::move(options))};
  Json& added = document["added_tokens"];
  std::unordered_set<std::string> known;
  for (const Json& token : added) known.insert(text(token, "content"));
  for (const Json& token : declared) {
    if (known.insert(text(token, "content")).second) added.push_back(token);
  }
  file.added_tokens = read_added_tokens(added, file.model.vocabulary());
  for (const Json* step : flatten(document, "normalizer", "normalizers")) {
    file.normalizers.push_back(read_normalizer(*step));
  }
  for (const Json* step : flatten(document, "pre_tokenizer", "pretokenizers")) {
    file.pre_tokenizers.push_back(read_pre_tokenizer(*step));
  }
  for (const Json* step : flatten(document, "post_processor", "processors")) add_post_processor(*step, file);
  for (const Json* step : flatten(document, "decoder", "decoders")) file.decoders.push_back(read_decoder(*step));
  file.decoders.push_back(join_decoder(has(document, "decoder") ? "" : " "));
  return file;
}

}  // namespace

TokenizerFile read_tokenizer_file(const std::filesystem::path& path, const Json& declared) {
  const std::string source = read_file_of_at_most(path, kMaxTokenizerFileBytes);
  try {
    return parse(source, declared);
  } catch (const InputError& error) {
    throw InputError("{}: {}", path.string(), error.what());
  } catch (const Json::exception& error) {
    throw InputError("{}: not laid out as a tokenizer is ({})", path.string(), error.what());
  }
}

}  // namespace preftune::text
