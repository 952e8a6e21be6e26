// The steps around a BPE model. Normalizers rewrite a text, pre-tokenizers cut it into words, and decoders turn the
// spellings of tokens back into text. Each mirrors the step of that name in Hugging Face's tokenizers.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "text/pattern.h"
#include "text/unicode.h"

namespace preftune::text {

// Steps of one kind, applied in order.
template <class Subject>
using Steps = std::vector<std::function<void(Subject&)>>;

using Normalizer = Steps<std::string>::value_type;

Normalizer unicode_normalizer(NormalForm form);
Normalizer lowercase_normalizer();
Normalizer prepend_normalizer(std::string prefix);
Normalizer replace_normalizer(Pattern pattern, std::string replacement);
Normalizer strip_normalizer(bool left, bool right);

struct Word {
  std::string text;  // Never empty.
  bool starts_input;
};
using Words = std::vector<Word>;
using PreTokenizer = Steps<Words>::value_type;

// What becomes of the delimiters.
enum class SplitBehavior { kRemoved, kIsolated, kMergedWithPrevious, kMergedWithNext, kContiguous };

// Which words get a leading space.
enum class PrependScheme { kNever, kFirst, kAlways };

// With `invert`, the delimiters are what the pattern does not match.
PreTokenizer split_pre_tokenizer(Pattern pattern, SplitBehavior behavior, bool invert = false);
PreTokenizer byte_level_pre_tokenizer(bool add_prefix_space, bool use_regex);
PreTokenizer metaspace_pre_tokenizer(const std::string& replacement, PrependScheme scheme, bool split);

using Spellings = std::vector<std::string>;
using Decoder = Steps<Spellings>::value_type;

Decoder byte_level_decoder();
Decoder byte_fallback_decoder();
Decoder join_decoder(std::string separator);
Decoder replace_decoder(Pattern pattern, std::string replacement);
Decoder strip_decoder(std::string character, size_t leading, size_t trailing);
Decoder metaspace_decoder(std::string replacement, PrependScheme scheme);

// These throw InputError if the steps make the subject far longer.
void apply_steps(const Steps<std::string>& steps, std::string& text);
void apply_steps(const Steps<Words>& steps, Words& words);
void apply_steps(const Steps<Spellings>& steps, Spellings& tokens);

}  // namespace preftune::text
