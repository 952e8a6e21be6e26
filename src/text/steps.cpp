#include "text/steps.h"

#include <optional>
#include <utility>

#include "text/byte_alphabet.h"
#include "text/growth.h"

namespace preftune::text {
namespace {

constexpr std::string_view kGpt2Words = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// Whether two neighbouring stretches of a word stay together, given which of them are delimiters.
bool stay_together(SplitBehavior behavior, bool left, bool right) {
  switch (behavior) {
    case SplitBehavior::kMergedWithPrevious:
      return !left && right;
    case SplitBehavior::kMergedWithNext:
      return left && !right;
    case SplitBehavior::kContiguous:
      return left == right;
    default:
      return false;
  }
}

void split_word(const Word& word, const Pattern& pattern, SplitBehavior behavior, bool invert, Words& parts) {
  // The part being gathered is [begin, end). Its last stretch is a delimiter or not.
  size_t begin = 0;
  size_t end = 0;
  bool ends_in_delimiter = false;
  const auto finish_part = [&] {
    if (begin < end && !(behavior == SplitBehavior::kRemoved && ends_in_delimiter)) {
      parts.push_back({word.text.substr(begin, end - begin), word.starts_input && begin == 0});
    }
    begin = end;
  };
  const auto add_stretch = [&](size_t stretch_end, bool delimiter) {
    if (!stay_together(behavior, ends_in_delimiter, delimiter)) finish_part();
    end = stretch_end;
    ends_in_delimiter = delimiter;
  };
  for (const Pattern::Match& match : pattern.find_all(word.text)) {
    if (match.begin > end) add_stretch(match.begin, invert);
    add_stretch(match.end, !invert);
  }
  if (end < word.text.size()) add_stretch(word.text.size(), invert);
  finish_part();
}

size_t bytes_in(const std::string& text) { return text.size(); }
size_t bytes_in(const Word& word) { return word.text.size(); }

template <class Item>
size_t bytes_in(const std::vector<Item>& items) {
  size_t bytes = items.size();  // An empty token may get a separator.
  for (const Item& item : items) bytes += bytes_in(item);
  return bytes;
}

template <class Subject>
void apply_within_limit(const Steps<Subject>& steps, Subject& subject) {
  const size_t before = bytes_in(subject);
  for (const auto& step : steps) {
    step(subject);
    check_growth(before, bytes_in(subject));
  }
}

}  // namespace

void apply_steps(const Steps<std::string>& steps, std::string& text) { apply_within_limit(steps, text); }
void apply_steps(const Steps<Words>& steps, Words& words) { apply_within_limit(steps, words); }
void apply_steps(const Steps<Spellings>& steps, Spellings& tokens) { apply_within_limit(steps, tokens); }

Normalizer unicode_normalizer(NormalForm form) {
  return [form](std::string& text) { text = to_normal_form(text, form); };
}

Normalizer lowercase_normalizer() {
  return [](std::string& text) { text = to_lower(text); };
}

Normalizer prepend_normalizer(std::string prefix) {
  return [prefix = std::move(prefix)](std::string& text) {
    if (!text.empty()) text.insert(0, prefix);
  };
}

Normalizer replace_normalizer(Pattern pattern, std::string replacement) {
  return [pattern = std::move(pattern), replacement = std::move(replacement)](std::string& text) {
    text = pattern.replace_all(text, replacement);
  };
}

Normalizer strip_normalizer(bool left, bool right) {
  return [=](std::string& text) {
    if (left) text.erase(0, text.size() - trim_front(text, is_whitespace).size());
    if (right) text.resize(trim_back(text, is_whitespace).size());
  };
}

PreTokenizer split_pre_tokenizer(Pattern pattern, SplitBehavior behavior, bool invert) {
  return [pattern = std::move(pattern), behavior, invert](Words& words) {
    Words parts;
    for (const Word& word : words) split_word(word, pattern, behavior, invert, parts);
    words = std::move(parts);
  };
}

PreTokenizer byte_level_pre_tokenizer(bool add_prefix_space, bool use_regex) {
  PreTokenizer split;
  if (use_regex) split = split_pre_tokenizer(Pattern::regex(kGpt2Words), SplitBehavior::kIsolated);
  return [add_prefix_space, split](Words& words) {
    for (Word& word : words) {
      if (add_prefix_space && !word.text.starts_with(' ')) word.text.insert(0, " ");
    }
    if (split) split(words);
    for (Word& word : words) word.text = to_byte_alphabet(word.text);
  };
}

PreTokenizer metaspace_pre_tokenizer(const std::string& replacement, PrependScheme scheme, bool split) {
  PreTokenizer cut;
  if (split) cut = split_pre_tokenizer(Pattern::literal(replacement), SplitBehavior::kMergedWithNext);
  return [space = Pattern::literal(" "), replacement = std::string(replacement), scheme, cut](Words& words) {
    for (Word& word : words) {
      word.text = space.replace_all(word.text, replacement);
      const bool prepend = scheme == PrependScheme::kAlways || (scheme == PrependScheme::kFirst && word.starts_input);
      if (prepend && !word.text.starts_with(replacement)) word.text.insert(0, replacement);
    }
    if (cut) cut(words);
  };
}

Decoder byte_level_decoder() {
  return [](Spellings& tokens) {
    std::string bytes;
    for (const std::string& token : tokens) bytes += from_byte_alphabet(token).value_or(token);
    tokens = {repair_utf8(bytes)};
  };
}

Decoder byte_fallback_decoder() {
  return [](Spellings& tokens) {
    Spellings result;
    std::string bytes;
    // A run of byte tokens is text if all of it is valid. Otherwise each of its bytes is lost.
    const auto finish_run = [&] {
      if (find_invalid_utf8(bytes) != std::string::npos) {
        result.insert(result.end(), bytes.size(), "\uFFFD");
      } else if (!bytes.empty()) {
        result.push_back(bytes);
      }
      bytes.clear();
    };
    for (std::string& token : tokens) {
      if (const std::optional<uint8_t> byte = from_byte_token(token)) {
        bytes += static_cast<char>(*byte);
      } else {
        finish_run();
        result.push_back(std::move(token));
      }
    }
    finish_run();
    tokens = std::move(result);
  };
}

Decoder join_decoder(std::string separator) {
  return [separator = std::move(separator)](Spellings& tokens) {
    std::string text;
    for (size_t i = 0; i < tokens.size(); ++i) text.append(i > 0 ? separator : "").append(tokens[i]);
    tokens = {std::move(text)};
  };
}

Decoder replace_decoder(Pattern pattern, std::string replacement) {
  return [replace = replace_normalizer(std::move(pattern), std::move(replacement))](Spellings& tokens) {
    for (std::string& token : tokens) replace(token);
  };
}

Decoder strip_decoder(std::string character, size_t leading, size_t trailing) {
  return [character = std::move(character), leading, trailing](Spellings& tokens) {
    for (std::string& token : tokens) {
      std::string_view kept = token;
      for (size_t i = 0; i < leading && kept.starts_with(character); ++i) kept.remove_prefix(character.size());
      for (size_t i = 0; i < trailing && kept.ends_with(character); ++i) kept.remove_suffix(character.size());
      token = std::string(kept);
    }
  };
}

Decoder metaspace_decoder(std::string replacement, PrependScheme scheme) {
  return [pattern = Pattern::literal(std::move(replacement)), scheme](Spellings& tokens) {
    for (size_t i = 0; i < tokens.size(); ++i) {
      tokens[i] = pattern.replace_all(tokens[i], i == 0 && scheme != PrependScheme::kNever ? "" : " ");
    }
  };
}

}  // namespace preftune::text
