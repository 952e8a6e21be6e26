#include "text/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <new>

#include "base/error.h"
#include "text/growth.h"
#include "text/unicode.h"

namespace preftune::text {
namespace {

constexpr size_t kMaxExpressionBytes = 64 << 10;

// What one attempt at a match may take. The expressions of real tokenizers take a few steps for each byte at most.
constexpr uint64_t kMatchSteps = 100'000;
constexpr uint64_t kMatchStepsPerByte = 32;
constexpr uint32_t kMatchHeapKibibytes = 1 << 20;

// What a search writes to. Each thread has its own.
struct Workspace {
  Workspace() {
    if (!data || !context) throw std::bad_alloc();
    require(pcre2_set_heap_limit(context.get(), kMatchHeapKibibytes) == 0, "a limit can be set");
  }

  void allow_steps_for(std::string_view text) const {
    const uint64_t steps = std::min<uint64_t>(kMatchSteps + kMatchStepsPerByte * text.size(), UINT32_MAX);
    require(pcre2_set_match_limit(context.get(), steps) == 0, "a limit can be set");
  }

  std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> data{pcre2_match_data_create(1, nullptr),
                                                                      pcre2_match_data_free};
  std::unique_ptr<pcre2_match_context, void (*)(pcre2_match_context*)> context{pcre2_match_context_create(nullptr),
                                                                               pcre2_match_context_free};
};

std::string describe_status(int status) {
  PCRE2_UCHAR message[256];
  return pcre2_get_error_message(status, message, sizeof message) < 0 ? "unknown error"
                                                                      : reinterpret_cast<const char*>(message);
}

// PCRE2's own \s also takes U+180E, and its \w depends on the release.
std::string translate_escape(char letter, bool in_class) {
  std::string word = R"(\p{Alphabetic}\p{M}\p{Nd}\p{Pc})";
  if (letter == 's') return R"(\p{White_Space})";
  if (letter == 'S') return R"(\P{White_Space})";
  if (letter == 'w' && in_class) return word;
  // Outside a class, Oniguruma also counts the superscripts and fractions of Latin-1.
  if ((letter == 'w' || letter == 'W') && !in_class) return (letter == 'w' ? "[" : "[^") + word + "²³¹¼½¾]";
  if (letter == 'h') return R"(\p{ASCII_Hex_Digit})";
  if (letter == 'v') return R"(\x0B)";
  return {'\\', letter};
}

// Rewrites what the two dialects read differently.
std::string to_pcre2_dialect(std::string_view expression) {
  std::string result;
  int classes = 0;  // Oniguruma nests them, to mean their union.
  for (size_t at = 0; at < expression.size(); ++at) {
    const std::string_view rest = expression.substr(at);
    if (classes > 0 && (rest.starts_with("&&") || rest.starts_with("[^"))) {
      throw InputError("the regular expression {} intersects character classes, which is not supported", expression);
    }
    if (rest[0] == '\\' && rest.size() > 1) {
      result += translate_escape(expression[++at], classes > 0);
    } else if (classes > 0 && rest.starts_with("[:") && rest.find(":]") != std::string_view::npos) {
      const size_t length = rest.find(":]") + 2;
      result += rest.substr(0, length);
      at += length - 1;
    } else if (rest[0] == '[') {
      if (classes++ == 0) result += '[';
    } else if (rest[0] == ']' && classes > 0) {
      if (--classes == 0) result += ']';
    } else {
      result += rest[0];
    }
  }
  return result;
}

}  // namespace

Pattern Pattern::literal(std::string text) {
  Pattern pattern;
  pattern.literal_ = std::move(text);
  return pattern;
}

Pattern Pattern::regex(std::string_view expression) {
  if (expression.size() > kMaxExpressionBytes) {
    throw InputError("a regular expression has {} bytes, and the limit is {}", expression.size(), kMaxExpressionBytes);
  }
  const std::string translated = to_pcre2_dialect(expression);
  constexpr uint32_t kOptions = PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C;
  int status = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(translated.data()), translated.size(), kOptions,
                                   &status, &offset, nullptr);
  if (code == nullptr) {
    throw InputError("cannot compile the regular expression {}: {}", expression, describe_status(status));
  }
  Pattern pattern;
  pattern.code_.reset(code, pcre2_code_free);
  // Where the host allows no JIT, pcre2_match interprets the expression, with the same results.
  static_cast<void>(pcre2_jit_compile(code, PCRE2_JIT_COMPLETE));
  return pattern;
}

std::vector<Pattern::Match> Pattern::find_all(std::string_view text) const {
  if (code_) return find_regex(text);
  std::vector<Match> matches;
  if (literal_.empty()) return matches;
  for (size_t at = text.find(literal_); at != std::string_view::npos; at = text.find(literal_, at + literal_.size())) {
    matches.push_back({at, at + literal_.size()});
  }
  return matches;
}

std::vector<Pattern::Match> Pattern::find_regex(std::string_view text) const {
  std::vector<Match> matches;
  if (text.empty()) return matches;
  thread_local const Workspace workspace;
  workspace.allow_steps_for(text);
  for (size_t at = 0;;) {
    const auto search = [&](uint32_t options) {
      return pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), at,
                         options | PCRE2_NO_UTF_CHECK, workspace.data.get(), workspace.context.get());
    };
    int status = search(0);
    if (status == PCRE2_ERROR_JIT_STACKLIMIT) status = search(PCRE2_NO_JIT);
    if (status == PCRE2_ERROR_NOMATCH) return matches;
    if (status < 0) {
      throw InputError("the tokenizer cannot split this text: {}. Check the regular expressions in its tokenizer.json.",
                       describe_status(status));
    }
    const PCRE2_SIZE* found = pcre2_get_ovector_pointer(workspace.data.get());
    // An empty match does not count where the previous match ended.
    if (matches.empty() || found[1] > matches.back().end) matches.push_back({found[0], found[1]});
    at = found[1];
    if (at == text.size()) return matches;
    if (found[0] == found[1]) next_character(text, at);
  }
}

std::string Pattern::replace_all(std::string_view text, std::string_view replacement) const {
  std::string result;
  size_t done = 0;
  for (const Match& match : find_all(text)) {
    result.append(text, done, match.begin - done).append(replacement);
    done = match.end;
    check_growth(text.size(), result.size());
  }
  result.append(text, done);
  return result;
}

}  // namespace preftune::text
