#include "text/jinja/lexer.h"

#include <algorithm>
#include <charconv>
#include <optional>

#include "base/error.h"
#include "text/jinja/strings.h"
#include "text/unicode.h"

namespace preftune::text::jinja {
namespace {

using enum Token::Kind;
constexpr size_t kNotFound = std::string_view::npos;
constexpr size_t kMaxSourceBytes = 1 << 20;

bool is_decimal(char32_t c) { return c >= '0' && c <= '9'; }

// Reads the escape whose backslash was just before `at`, as Python does.
void append_escape(std::string& out, std::string_view text, size_t& at) {
  constexpr std::string_view kLetters = "\\'\"abfnrtv";
  constexpr std::string_view kMeanings = "\\'\"\a\b\f\n\r\t\v";
  const char letter = text[at];
  const size_t hex_digits = letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
  if (const size_t index = kLetters.find(letter); index != kNotFound) {
    out += kMeanings[index];
    ++at;
  } else if (letter == '\n') {
    ++at;
  } else if (hex_digits > 0 || (letter >= '0' && letter <= '7')) {
    const std::string_view digits = hex_digits > 0 ? text.substr(++at, hex_digits) : text.substr(at, 3);
    uint32_t code = 0;
    const size_t used =
        std::from_chars(digits.data(), digits.data() + digits.size(), code, hex_digits > 0 ? 16 : 8).ptr -
        digits.data();
    if (used < hex_digits || !is_character(code)) {
      throw InputError("the escape \\{} in a string does not name a character", letter);
    }
    append_character(out, code);
    at += used;
  } else {
    out += '\\';
  }
}

class Lexer {
 public:
  Lexer(std::string_view source, int& line) : source_(source), rest_(source), line_(line) {}

  std::vector<Token> run() {
    for (size_t at = find_tag(); at != kNotFound; at = find_tag()) {
      const char opener = rest_[at + 1];
      text_before_tag(at);
      if (opener == '#') {
        comment();
      } else if (const std::optional<size_t> end = opener == '%' ? word_tag_end(rest_, "raw") : std::nullopt) {
        raw_block(*end);
      } else {
        tag(opener == '%');
      }
    }
    emit(kText, rest_.size());
    emit(kEnd, 0);
    return std::move(tokens_);
  }

 private:
  void skip(size_t length) {
    line_ += static_cast<int>(std::ranges::count(rest_.substr(0, length), '\n'));
    rest_.remove_prefix(length);
  }

  void skip_spaces() { skip(rest_.size() - trim_front(rest_, is_space).size()); }

  void emit(Token::Kind kind, size_t length) {
    if (kind != kText || length > 0) tokens_.push_back({kind, std::string(rest_.substr(0, length)), line_});
    skip(length);
  }

  size_t find_tag() const {
    size_t at = rest_.find('{');
    while (at != kNotFound && rest_.substr(at + 1, 1).find_first_of("{%#") != 0) at = rest_.find('{', at + 1);
    return at;
  }

  static size_t opener_length(std::string_view tag) { return tag.substr(2, 1).find_first_of("-+") == 0 ? 3 : 2; }

  // Emits the text up to the tag at `at`, less the whitespace that the tag removes, and moves past the tag's opener.
  void text_before_tag(size_t at) {
    std::string_view text = rest_.substr(0, at);
    const std::string_view tag = rest_.substr(at);
    if (tag.substr(2).starts_with('-')) {
      text = trim_back(text, is_space);
    } else if (tag[1] != '{' && opener_length(tag) == 2) {
      const std::string_view kept = trim_back(text, [](char32_t c) { return c != '\n' && is_space(c); });
      const size_t offset = source_.size() - rest_.size() + kept.size();
      if (offset == 0 || source_[offset - 1] == '\n') text = kept;
    }
    emit(kText, text.size());
    skip(at - text.size() + opener_length(tag));
  }

  // Moves past a closer such as "-%}", and the whitespace that it removes.
  bool skip_closer(std::string_view closer, bool trims_newline) {
    const char sign = rest_.empty() ? ' ' : rest_[0];
    const size_t sign_length = sign == '-' || (sign == '+' && closer != "}}") ? 1 : 0;
    if (!rest_.substr(sign_length).starts_with(closer)) return false;
    skip(sign_length + closer.size());
    if (sign == '-') skip_spaces();
    if (sign_length == 0 && trims_newline && rest_.starts_with('\n')) skip(1);
    return true;
  }

  void comment() {
    const size_t end = rest_.find("#}");
    if (end == kNotFound) throw InputError("a comment is not closed with #}}");
    skip(end > 0 && (rest_[end - 1] == '-' || rest_[end - 1] == '+') ? end - 1 : end);
    skip_closer("#}", true);
  }

  // If the inside of a tag is just `word`, the offset of its closer.
  static std::optional<size_t> word_tag_end(std::string_view inside, std::string_view word) {
    std::string_view rest = trim_front(inside, is_space);
    if (!rest.starts_with(word)) return std::nullopt;
    rest = trim_front(rest.substr(word.size()), is_space);
    if (!rest.starts_with("%}") && !rest.starts_with("-%}") && !rest.starts_with("+%}")) return std::nullopt;
    return inside.size() - rest.size();
  }

  void raw_block(size_t closer) {
    skip(closer);
    skip_closer("%}", false);
    for (size_t at = rest_.find("{%"); at != kNotFound; at = rest_.find("{%", at + 2)) {
      if (const auto end = word_tag_end(rest_.substr(at + opener_length(rest_.substr(at))), "endraw")) {
        text_before_tag(at);
        skip(*end);
        skip_closer("%}", true);
        return;
      }
    }
    throw InputError("a raw block is not closed with endraw");
  }

  void tag(bool block) {
    const std::string_view closer = block ? "%}" : "}}";
    emit(block ? kBlockBegin : kPrintBegin, 0);
    int brackets = 0;  // Inside them, "}}" closes two mappings.
    for (skip_spaces(); brackets > 0 || !skip_closer(closer, block); skip_spaces()) {
      if (rest_.empty()) throw InputError("a tag is not closed with {}", closer);
      const char first = rest_[0];
      const size_t word = rest_.size() - trim_front(rest_, is_word_character).size();
      if (first == '"' || first == '\'') {
        string();
      } else if (is_decimal(first)) {
        number(word);
      } else if (word > 0) {
        emit(kName, word);
      } else {
        symbol();
        if (first == '(' || first == '[' || first == '{') ++brackets;
        if ((first == ')' || first == ']' || first == '}') && --brackets < 0)
          throw InputError("unexpected '{}'", first);
      }
    }
    tokens_.push_back({block ? kBlockEnd : kPrintEnd, std::string(closer), tokens_.back().line});
  }

  void string() {
    std::string text;
    size_t at = 1;
    while (at < rest_.size() && rest_[at] != rest_[0]) {
      if (rest_[at] == '\\' && at + 1 < rest_.size()) {
        append_escape(text, rest_, ++at);
      } else {
        text += rest_[at++];
      }
    }
    if (at == rest_.size()) throw InputError("a string is not closed with {}", rest_[0]);
    tokens_.push_back({kString, std::move(text), line_});
    skip(at + 1);
  }

  void number(size_t word_length) {
    if (rest_[0] == '0' && rest_.substr(1, 1).find_first_of("xXoObB") == 0) return emit(kInteger, word_length);
    const auto digits_end = [&](size_t at) {
      return std::min(rest_.find_first_not_of("0123456789_", at), rest_.size());
    };
    const auto digit_at = [&](size_t at) { return at < rest_.size() && is_decimal(rest_[at]); };
    const size_t whole = digits_end(0);
    if (tokens_.back().kind == kSymbol && tokens_.back().text == ".") return emit(kInteger, whole);  // As in a.0.1
    size_t end = digit_at(whole + 1) && rest_[whole] == '.' ? digits_end(whole + 1) : whole;
    if (rest_.substr(end, 1).find_first_of("eE") == 0) {
      const size_t exponent = end + (rest_.substr(end + 1, 1).find_first_of("+-") == 0 ? 2 : 1);
      if (digit_at(exponent)) end = digits_end(exponent);
    }
    emit(end == whole ? kInteger : kFloat, end);
  }

  void symbol() {
    for (const std::string_view pair : {"//", "**", "==", "!=", "<=", ">="}) {
      if (rest_.starts_with(pair)) return emit(kSymbol, 2);
    }
    size_t length = 0;
    if (std::u32string_view(U"+-*/%~[](){}<>=.:|,").find(next_character(rest_, length)) == kNotFound) {
      throw InputError("unexpected '{}'", rest_.substr(0, length));
    }
    emit(kSymbol, 1);
  }

  std::string_view source_;
  std::string_view rest_;
  int& line_;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> lex(std::string_view source, int& line) {
  if (source.size() > kMaxSourceBytes) {
    throw InputError("the template has {} bytes, and the limit is {}. Check that it is the right file.", source.size(),
                     kMaxSourceBytes);
  }
  if (const size_t at = find_invalid_utf8(source); at != kNotFound) {
    line += static_cast<int>(std::ranges::count(source.substr(0, at), '\n'));
    throw InputError("the template is not valid UTF-8");
  }
  std::string text = replace(replace(source, "\r\n", "\n", -1), "\r", "\n", -1);
  if (text.ends_with('\n')) text.pop_back();
  return Lexer(text, line).run();
}

}  // namespace preftune::text::jinja
