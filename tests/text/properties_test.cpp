// What must hold for any text, any vocabulary and any template, tried on seeded random ones.
#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <nlohmann/json.hpp>

#include "base/random.h"
#include "support/scratch_folder.h"
#include "text/byte_alphabet.h"
#include "text/chat_template.h"
#include "text/jinja/strings.h"
#include "text/unicode.h"

namespace preftune::text {
namespace {

using Json = nlohmann::ordered_json;
using Ids = std::vector<int32_t>;
using Texts = std::vector<std::string>;

constexpr const char* kByteLevel = PREFTUNE_SOURCE_DIR "/tests/conformance/models/llama";

class Property : public testing::Test {
 protected:
  size_t below(size_t count) { return random_.bits(draws_++) % count; }
  std::string one_of(const Texts& choices) { return choices[below(choices.size())]; }

  std::string text_of(const Texts& pieces, size_t most) {
    std::string text;
    for (size_t count = below(most + 1); count > 0; --count) text += one_of(pieces);
    return text;
  }

  // Characters of every length and of any plane, among those that tokenizers and templates treat specially.
  std::string any_text() {
    std::string text;
    for (size_t count = below(12); count > 0; --count) {
      text += text_of({" ", "\n", "\r", "\t", "the", "'s", "12", "\\", "\"", "{{", "%}", "e", "\u0301", "\u00A0"}, 3);
      const auto code = static_cast<int64_t>(below(0x110000 >> (4 * below(5))));
      if (is_character(code)) append_character(text, code);
    }
    return text;
  }

  Tokenizer load(const Json& file) const {
    folder_.write("tokenizer.json", file.dump());
    return Tokenizer(folder_.path());
  }

  std::string render(const std::string& source, const Json& messages = Json::array()) const {
    return ChatTemplate(source, "test", byte_level_).render(messages, false);
  }

  const Tokenizer byte_level_{kByteLevel};

 private:
  ScratchFolder folder_;
  RandomStream random_ = RandomStream(7).fork(testing::UnitTest::GetInstance()->current_test_info()->name());
  uint64_t draws_ = 0;
};

Ids operator+(Ids left, const Ids& right) {
  left.insert(left.end(), right.begin(), right.end());
  return left;
}

// As Llama 2's.
Json sentencepiece_file() {
  Json file = Json::parse(R"({"model": {"byte_fallback": true, "merges": ["▁ t", "h e", "▁t he", "▁ ▁", "e ▁"]},
      "added_tokens": [{"content": "</s>", "special": true}],
      "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"},
          {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]},
      "decoder": {"type": "Sequence", "decoders": [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
          {"type": "ByteFallback"}, {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]}})");
  int id = 0;
  for (; id < 256; ++id) file["model"]["vocab"][to_byte_token(id)] = id;
  for (const char* token : {"▁", "t", "h", "e", "▁t", "he", "▁the", "▁▁", "e▁"}) file["model"]["vocab"][token] = id++;
  return file;
}

TEST_F(Property, DecodingUndoesEncoding) {
  const Tokenizer sentencepiece = load(sentencepiece_file());
  for (int trial = 0; trial < 2000; ++trial) {
    const std::string text = any_text();
    ASSERT_EQ(byte_level_.decode(byte_level_.encode(text, false), false), text);
    ASSERT_EQ(sentencepiece.decode(sentencepiece.encode(text, false), false), jinja::replace(text, "▁", " ", -1));
  }
}

TEST_F(Property, TextsEncodeApartAcrossASpecialToken) {
  const Tokenizer sentencepiece = load(sentencepiece_file());
  for (int trial = 0; trial < 1000; ++trial) {
    const Tokenizer& tokenizer = trial % 2 == 0 ? byte_level_ : sentencepiece;
    const std::string left = any_text();
    const std::string right = any_text();
    ASSERT_EQ(tokenizer.encode(left + "</s>" + right, false),
              tokenizer.encode(left, false) + Ids{tokenizer.id_of("</s>").value()} + tokenizer.encode(right, false));
  }
}

TEST_F(Property, TextsEncodeTogetherAsTheyDoAlone) {
  Json file = sentencepiece_file();
  file["normalizer"] = nullptr;
  file["pre_tokenizer"] = {{"type", "Metaspace"}, {"replacement", "▁"}, {"prepend_scheme", "first"}};
  const Tokenizer metaspace = load(file);
  for (int trial = 0; trial < 1000; ++trial) {
    const Tokenizer& tokenizer = trial % 2 == 0 ? byte_level_ : metaspace;
    Texts texts(below(4));
    std::vector<Ids> alone;
    for (std::string& text : texts) {
      text = text_of({"</s>", "the", " he"}, 5);
      alone.push_back(tokenizer.encode(text, true));
    }
    ASSERT_EQ(tokenizer.encode_all(std::vector<std::string_view>(texts.begin(), texts.end()), true), alone);
  }
}

TEST_F(Property, AnyIdsDecodeToUtf8) {
  const Tokenizer sentencepiece = load(sentencepiece_file());
  for (int trial = 0; trial < 2000; ++trial) {
    const Tokenizer& tokenizer = trial % 2 == 0 ? byte_level_ : sentencepiece;
    Ids ids(below(10));
    for (int32_t& id : ids) id = static_cast<int32_t>(below(tokenizer.size() + 4)) - 2;
    ASSERT_NO_THROW(Json(tokenizer.decode(ids, false)).dump()) << trial;  // The library checks UTF-8 by itself.
  }
}

// The definition of BPE. A character outside the vocabulary is dropped.
Texts merge_slowly(const std::string& text, const Json& model) {
  Texts symbols;
  for (size_t begin = 0, end = 0; begin < text.size(); begin = end) {
    next_character(text, end);
    if (model["vocab"].contains(text.substr(begin, end - begin))) symbols.push_back(text.substr(begin, end - begin));
  }
  const auto merges = model["merges"].get<Texts>();
  for (size_t rank = 0; rank < merges.size();) {
    const auto pair = std::ranges::adjacent_find(
        symbols, [&](const std::string& left, const std::string& right) { return left + " " + right == merges[rank]; });
    rank = pair == symbols.end() ? rank + 1 : 0;
    if (pair == symbols.end()) continue;
    *pair += pair[1];
    symbols.erase(pair + 1);
  }
  return symbols;
}

// The vocabularies spell the same words, so this also shows that none is given another's cached tokens.
TEST_F(Property, MergingFollowsTheDefinitionInAnyVocabulary) {
  for (int trial = 0; trial < 60; ++trial) {
    Texts tokens = {"a", "b", "é", "▁"};
    Json model = {{"merges", Json::array()}};
    while (tokens.size() < 14) {
      const std::string left = one_of(tokens);
      const std::string right = one_of(tokens);
      if (count_characters(left + right) > 4 || std::ranges::count(tokens, left + right) > 0) continue;
      tokens.push_back(left + right);
      model["merges"].push_back(left + " " + right);
    }
    for (size_t id = 0; id < tokens.size(); ++id) model["vocab"][tokens[id]] = id;
    const Tokenizer tokenizer = load({{"model", model}});
    for (int sample = 0; sample < 30; ++sample) {
      const std::string text = text_of({"a", "a", "b", "é", "▁", "▁", "x"}, 30);
      Texts spelled;
      for (const int32_t id : tokenizer.encode(text, false)) spelled.push_back(tokens.at(id));
      ASSERT_EQ(spelled, merge_slowly(text, model)) << text << " with " << model["merges"];
    }
  }
}

TEST_F(Property, EquivalentTextsHaveOneNormalForm) {
  const std::vector<Texts> spellings = {{"é", "e\u0301"},
                                        {"\u1EA1\u0301", "a\u0301\u0323", "á\u0323"},
                                        {"각", "가\u11A8", "\u1100\u1161\u11A8"},
                                        {"≠", "=\u0338"},
                                        {"K", "\u212A"},
                                        {"plain words "}};
  for (int trial = 0; trial < 1000; ++trial) {
    std::string composed;
    std::string text;
    for (size_t count = below(8); count > 0; --count) {
      const Texts& choices = spellings[below(spellings.size())];
      composed += choices[0];
      text += one_of(choices);
    }
    ASSERT_EQ(to_normal_form(text, NormalForm::kNfc), composed);
    ASSERT_EQ(to_normal_form(text, NormalForm::kNfd), to_normal_form(composed, NormalForm::kNfd));
  }
}

TEST_F(Property, AStrayByteIsFoundAndReplacedWhereverItIs) {
  for (int trial = 0; trial < 1000; ++trial) {
    const std::string before = any_text() + std::string(below(20), 'a');
    const std::string after = any_text();
    const std::string damaged = before + one_of({"\x80", "\xC3", "\xE2\x96", "\xFF"}) + after;
    ASSERT_EQ(find_invalid_utf8(damaged), before.size());
    ASSERT_EQ(repair_utf8(damaged), before + "\uFFFD" + after);
  }
}

TEST_F(Property, AMessageSurvivesPrintingAndEscaping) {
  for (int trial = 0; trial < 500; ++trial) {
    const std::string text = any_text();
    const Json messages = Json::array({text});
    ASSERT_EQ(render("{{ messages[0] }}", messages), text);
    ASSERT_EQ(Json::parse(render("{{ messages|tojson }}", messages)), messages);
    ASSERT_EQ(Json::parse(render("{{ messages|tojson(ensure_ascii=true) }}", messages)), messages);
    ASSERT_EQ(render("{{ " + render("{{ messages }}", messages) + "[0] }}"), text);  // Python's repr is a literal.
  }
}

TEST_F(Property, StringOperationsUndoEachOther) {
  for (int trial = 0; trial < 500; ++trial) {
    const std::string text = any_text();
    const Json messages = {text, one_of({" ", "e", "\u0301", "12"}), static_cast<int>(below(40)) - 20};
    ASSERT_EQ(render("{% set s, mark, i = messages %}{{ s[:i] + s[i:] }}{{ s[::-1]|reverse }}{{ s|list|join }}"
                     "{{ s.split(mark, i)|join(mark) }}{{ mark.join(s.rsplit(mark, i)) }}{{ s.rpartition(mark)|join }}"
                     "{{ s.splitlines(true)|join }}",
                     messages),
              jinja::repeat(text, 7));
  }
}

// Makes a template together with a function that computes its text from the variable `i`.
class GeneratedTemplate : public Property {
 protected:
  template <class Result>
  struct Piece {
    std::string source;
    std::function<Result(int64_t i)> value;
  };

  // Only the brackets that precedence needs: sums of products.
  Piece<int64_t> expression(int depth, bool is_sum = true) {
    const auto operand = [&] { return is_sum ? expression(depth, false) : atom(depth); };
    Piece<int64_t> result = operand();
    for (size_t count = below(3); count > 0; --count) {
      const bool first_kind = below(2) == 0;
      const Piece<int64_t> next = is_sum || first_kind ? operand() : number(1 + below(5));
      result.source += (is_sum ? first_kind ? " + " : " - " : first_kind ? " * " : " % ") + next.source;
      result.value = [=, left = result.value, right = next.value](int64_t i) {
        const int64_t a = left(i);
        const int64_t b = right(i);
        if (is_sum) return first_kind ? a + b : a - b;
        return first_kind ? a * b : (a % b + b) % b;
      };
    }
    return result;
  }

  Piece<std::string> body(int depth) {
    Piece<std::string> first = statement(depth);
    if (below(2) == 0) return first;
    Piece<std::string> rest = body(depth);
    return {first.source + rest.source, [=](int64_t i) { return first.value(i) + rest.value(i); }};
  }

 private:
  static Piece<int64_t> number(int64_t value) {
    return {std::to_string(value), [value](int64_t) { return value; }};
  }

  Piece<int64_t> atom(int depth) {
    const size_t kind = below(depth > 0 ? 3 : 2);
    if (kind == 0) return number(static_cast<int64_t>(below(7)) - 3);
    if (kind == 1) return {"i", [](int64_t i) { return i; }};
    const Piece<int64_t> inner = expression(depth - 1);
    return {"(" + inner.source + ")", inner.value};
  }

  // With whitespace around it that its own marks remove.
  std::string tag(const std::string& inside) {
    return text_of({" ", "\n"}, 2) + "{%- " + inside + " -%}" + text_of({" ", "\t", "\r\n"}, 2);
  }

  Piece<std::string> statement(int depth) {
    const size_t kind = below(depth > 0 ? 6 : 2);
    if (kind == 0) {
      std::string text = "<" + text_of({"a", " ", "\n", "é", "}}", "%", "'"}, 4) + ">";
      return {text, [text](int64_t) { return text; }};
    }
    Piece<int64_t> value = expression(1);
    if (kind == 1) return {"{{ " + value.source + " }}", [=](int64_t i) { return std::to_string(value.value(i)); }};
    Piece<std::string> inner = body(depth - 1);
    const auto with = [=](int64_t i) { return inner.value((value.value(i) % 4 + 4) % 4); };
    const std::string small = "(" + value.source + ") % 4";
    if (kind == 2) return {tag("with i = " + small) + inner.source + tag("endwith"), with};
    if (kind == 3) {
      return {
          tag("with") + tag("macro f(i)") + inner.source + tag("endmacro") + "{{ f(" + small + ") }}" + tag("endwith"),
          with};
    }
    if (kind == 4) {
      return {tag("for i in range(i)") + inner.source + tag("endfor"), [=](int64_t count) {
                std::string text;
                for (int64_t i = 0; i < count; ++i) text += inner.value(i);
                return text;
              }};
    }
    Piece<std::string> other = body(depth - 1);
    return {tag("if " + value.source + " > 0") + inner.source + tag("else") + other.source + tag("endif"),
            [=](int64_t i) { return value.value(i) > 0 ? inner.value(i) : other.value(i); }};
  }
};

TEST_F(GeneratedTemplate, RendersAsItsOracleSays) {
  for (int trial = 0; trial < 300; ++trial) {
    const Piece<std::string> piece = body(3);
    ASSERT_EQ(render("{% set i = 3 %}" + piece.source), piece.value(3)) << piece.source;
  }
}

}  // namespace
}  // namespace preftune::text
