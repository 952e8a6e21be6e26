#include "text/tokenizer.h"

#include <gtest/gtest.h>

#include <future>
#include <nlohmann/json.hpp>

#include "support/errors.h"
#include "support/scratch_folder.h"
#include "text/chat_template.h"
#include "text/jinja/strings.h"
#include "text/unicode.h"

namespace preftune::text {
namespace {

using Json = nlohmann::ordered_json;
using Ids = std::vector<int32_t>;
using Texts = std::vector<std::string>;

constexpr const char* kLlama = PREFTUNE_SOURCE_DIR "/tests/conformance/models/llama";

// A tokenizer.json with a few letters and merges, which each test patches.
class SmallTokenizer : public testing::Test {
 protected:
  Tokenizer make(const std::string& patch = "{}") {
    Json file = Json::parse(R"({"model": {"type": "BPE", "merges": ["b c", "a b", "a a", "aa aa", "▁ a"]}})");
    for (size_t id = 0; id < tokens_.size(); ++id) file["model"]["vocab"][tokens_[id]] = id;
    file.merge_patch(Json::parse(patch));
    folder_.write("tokenizer.json", file.dump());
    return Tokenizer(folder_.path());
  }

  // The tokens of a text, joined by bars.
  std::string spell(const std::string& patch, const std::string& text) {
    std::string result;
    for (const int32_t id : make(patch).encode(text, true)) result += (result.empty() ? "" : "|") + tokens_.at(id);
    return result;
  }

  Ids ids(const Texts& tokens) const {
    Ids result;
    for (const std::string& token : tokens) result.push_back(std::ranges::find(tokens_, token) - tokens_.begin());
    return result;
  }

  ScratchFolder folder_;
  Texts tokens_ = {"<unk>", "<s>", "</s>", "a",   "b",  "c",    " ",  "▁",      "1",
                   "11",    "bc",  "ab",   "abc", "aa", "aaaa", "▁a", "<0xC3>", "<0xA9>"};
};

TEST_F(SmallTokenizer, MergesByRankAndThenFromTheLeft) {
  EXPECT_EQ(spell("{}", "abc"), "a|bc");
  EXPECT_EQ(spell("{}", "aaaaaaa"), "aaaa|aa|a");
  EXPECT_EQ(spell(R"({"model": {"merges": [["a", "b"], ["b", "c"]]}})", "abc"), "ab|c");
  EXPECT_EQ(spell(R"({"model": {"ignore_merges": true}})", "abc"), "abc");
}

TEST_F(SmallTokenizer, EncodesOneHugeWord) {
  EXPECT_EQ(make().encode(std::string(1'000'000, 'a'), false), Ids(250'000, ids({"aaaa"})[0]));
}

TEST_F(SmallTokenizer, UnknownCharactersAreDroppedNamedOrSpelledInBytes) {
  EXPECT_EQ(spell("{}", "céxc"), "c|c");
  EXPECT_EQ(spell(R"({"model": {"unk_token": "<unk>"}})", "céxc"), "c|<unk>|<unk>|c");
  EXPECT_EQ(spell(R"({"model": {"unk_token": "<unk>", "fuse_unk": true}})", "céxc"), "c|<unk>|c");
  EXPECT_EQ(spell(R"({"model": {"unk_token": "<unk>", "byte_fallback": true}})", "céxc"), "c|<0xC3>|<0xA9>|<unk>|c");
}

TEST_F(SmallTokenizer, NormalizersRunInOrder) {
  EXPECT_EQ(spell(R"({"normalizer": {"type": "Sequence", "normalizers": [{"type": "NFKD"}, {"type": "StripAccents"},
                {"type": "Lowercase"}, {"type": "Strip"}, {"type": "Prepend", "prepend": "▁"},
                {"type": "Replace", "pattern": {"Regex": "\\s+"}, "content": "▁"}]}})",
                  " Á \t①  "),
            "▁a|▁|1");
  EXPECT_EQ(spell(R"({"normalizer": {"type": "NFC"}, "model": {"byte_fallback": true}})", "e\u0301"), "<0xC3>|<0xA9>");
}

TEST(NormalForm, OrdersAndComposesALongRunOfMarks) {
  std::string mixed;
  std::string below;
  std::string above;
  for (int i = 0; i < 100'000; ++i) {
    mixed += "\u0301\u0323";
    below += "\u0323";
    above += "\u0301";
  }
  EXPECT_TRUE(to_normal_form("a" + mixed, NormalForm::kNfc) == "\u1EA1" + below.substr(2) + above);
}

TEST_F(SmallTokenizer, SplitPlacesDelimitersAsItsBehaviorSays) {
  tokens_.insert(tokens_.end(), {"a1", "1b"});
  const auto split = [&](const std::string& behavior) {
    return spell(R"({"model": {"ignore_merges": true}, "pre_tokenizer": {"type": "Split", "pattern": {"String": "1"},
                     "behavior": )" +
                     behavior + "}}",
                 "a11b");
  };
  EXPECT_EQ(split(R"("Removed")"), "a|b");
  EXPECT_EQ(split(R"("Removed", "invert": true)"), "1|1");
  EXPECT_EQ(split(R"("Isolated")"), "a|1|1|b");
  EXPECT_EQ(split(R"("Contiguous")"), "a|11|b");
  EXPECT_EQ(split(R"("MergedWithPrevious")"), "a1|1|b");
  EXPECT_EQ(split(R"("MergedWithNext")"), "a|1|1b");
}

TEST_F(SmallTokenizer, MetaspacePrependsAsItsSchemeSays) {
  const auto with = [&](const std::string& scheme) {
    return spell(R"({"added_tokens": [{"content": "<s>", "special": true}],
                     "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": ")" +
                     scheme + "\"}}",
                 "a a<s>a");
  };
  EXPECT_EQ(with("always"), "▁a|▁a|<s>|▁a");
  EXPECT_EQ(with("first"), "▁a|▁a|<s>|a");
  EXPECT_EQ(with("never"), "a|▁a|<s>|a");
}

TEST_F(SmallTokenizer, AddedTokensHonourTheirOptions) {
  EXPECT_EQ(spell(R"({"added_tokens": [{"content": "ab"}, {"content": "abc"}]})", "abcab"), "abc|ab");
  EXPECT_EQ(spell(R"({"added_tokens": [{"content": "<s>", "lstrip": true}]})", "a  <s> b"), "a|<s>| |b");
  EXPECT_EQ(spell(R"({"added_tokens": [{"content": "<s>", "rstrip": true}]})", "a <s>  b"), "a| |<s>|b");
  EXPECT_EQ(spell(R"({"added_tokens": [{"content": "11", "single_word": true}]})", "a11 11"), "a|1|1| |11");
  EXPECT_EQ(spell(R"({"normalizer": {"type": "Lowercase"}, "added_tokens": [{"content": "abc", "normalized": true},
                                                                          {"content": "aa", "normalized": false}]})",
                  "ABCAAAA"),
            "abc|aaaa");
}

TEST_F(SmallTokenizer, NewAddedTokensFollowTheVocabulary) {
  const Tokenizer tokenizer = make(R"({"added_tokens": [{"content": "<end>", "special": true}, {"content": "<x>"}]})");
  EXPECT_EQ(tokenizer.size(), 20);
  EXPECT_EQ(tokenizer.id_of("<end>"), 18);
  EXPECT_EQ(tokenizer.id_of("<y>"), std::nullopt);
  EXPECT_EQ(tokenizer.decode(Ids{18, 19, 20, -1, 3}, false), "<end> <x> a");
  EXPECT_EQ(tokenizer.decode(Ids{18, 19, 3}, true), "<x> a");
}

TEST_F(SmallTokenizer, PostProcessorWrapsTheTextOnRequest) {
  const Tokenizer tokenizer = make(R"({"post_processor": {"type": "TemplateProcessing",
      "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}, {"SpecialToken": {"id": "</s>"}}],
      "special_tokens": {"<s>": {"ids": [1]}, "</s>": {"ids": [2]}}}})");
  EXPECT_EQ(tokenizer.encode("a", true), ids({"<s>", "a", "</s>"}));
  EXPECT_EQ(tokenizer.encode("a", false), ids({"a"}));
}

TEST_F(SmallTokenizer, DecodersRestoreSpacesAndBytes) {
  const Tokenizer tokenizer = make(R"({"decoder": {"type": "Sequence", "decoders": [
      {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"},
      {"type": "Strip", "content": " ", "start": 1, "stop": 0}]}})");
  EXPECT_EQ(tokenizer.decode(ids({"▁a", "<0xC3>", "<0xA9>", "▁a", "<0xC3>"}), false), "aé a\uFFFD");
  EXPECT_EQ(tokenizer.decode({}, false), "");
  EXPECT_EQ(make(R"({"decoder": {"type": "Metaspace", "replacement": "▁"}})").decode(ids({"▁a", "▁a"}), false), "a a");
}

TEST_F(SmallTokenizer, RefusesByNameWhatItCannotHonour) {
  for (const auto& test : std::initializer_list<std::pair<const char*, const char*>>{
           {R"({"model": {"type": "Unigram", "vocab": [["a", -1.5]]}})", "Unigram"},
           {R"({"model": {"dropout": 0.1}})", "dropout"},
           {R"({"model": {"end_of_word_suffix": "</w>"}})", "end_of_word_suffix"},
           {R"({"normalizer": {"type": "Precompiled"}})", "Precompiled"},
           {R"({"pre_tokenizer": {"type": "UnicodeScripts"}})", "UnicodeScripts"},
           {R"({"decoder": {"type": "WordPiece"}})", "WordPiece"},
           {R"({"pre_tokenizer": {"type": "Split", "pattern": {"Regex": "[a&&b]"}}})", "intersects"},
           {R"({"pre_tokenizer": {"type": "Split", "pattern": {"Regex": "(a"}}})", "cannot compile"},
           {R"({"pre_tokenizer": {"type": "Split"}})", "pattern"},
           {R"({"model": {"merges": ["a b", "c c"]}})", "merge 2 needs the token \"cc\""},
           {R"({"model": {"merges": [["a", "b"], ["a"]]}})", "merge 2 is not a pair"},
           {R"({"model": {"vocab": {"z": 4000000000}}})", "4000000000"},
           {R"({"model": {"vocab": {"z": -1}}})", "natural number"},
       }) {
    EXPECT_THAT([&] { make(test.first); }, RefusesWith("tokenizer.json", test.second));
  }
}

TEST_F(SmallTokenizer, RefusesAMissingOrBrokenFile) {
  const auto load = [&] { return Tokenizer(folder_.path()); };
  EXPECT_THAT(load, RefusesWith("tokenizer.json does not exist"));
  folder_.write("tokenizer.json", R"({"model": {"vocab": {"a")");
  EXPECT_THAT(load, RefusesWith("tokenizer.json", "not valid JSON"));
  folder_.write("tokenizer.json", std::string(100'000, '['));
  EXPECT_THAT(load, RefusesWith("nested"));
}

TEST_F(SmallTokenizer, RefusesFilesBeyondTheLimits) {
  const auto load = [&] { return Tokenizer(folder_.path()); };
  make();
  const std::filesystem::path config = folder_.write("tokenizer_config.json", std::string(100'000, '['));
  EXPECT_THAT(load, RefusesWith("tokenizer_config.json", "nested more than 64"));
  std::filesystem::remove(config);
  std::filesystem::create_symlink(config, config);
  EXPECT_THAT(load, RefusesWith("tokenizer_config.json", "cannot be read"));
  std::filesystem::remove(config);
  std::filesystem::resize_file(folder_.path() / "tokenizer.json", int64_t{1} << 30);
  EXPECT_THAT(load, RefusesWith("tokenizer.json", "limit", "256"));
}

TEST_F(SmallTokenizer, RefusesStepsBeyondTheLimits) {
  const auto normalizing = [&](const std::string& step, int times, const std::string& text = "a") {
    std::string steps = jinja::repeat(step + ",", times - 1) + step;
    return [this, steps, text = std::string(text)] {
      make(R"({"normalizer": {"type": "Sequence", "normalizers": [)" + steps + "]}}").encode(text, false);
    };
  };
  const auto replacing = [](const std::string& regex, const std::string& content) {
    return Json{{"type", "Replace"}, {"pattern", {{"Regex", regex}}}, {"content", content}}.dump();
  };
  EXPECT_NO_THROW(normalizing(R"({"type": "NFKC"})", 256, jinja::repeat("\uFDFA", 200))());  // It grows the most.
  EXPECT_THAT(normalizing(R"({"type": "NFC"})", 257), RefusesWith("more than 256 normalizers"));
  EXPECT_THAT(normalizing(replacing("a", "aa"), 60), RefusesWith("over 32 times as long"));
  EXPECT_THAT(normalizing(replacing("a", std::string(100'000, 'b')), 1, std::string(1'000'000, 'a')),
              RefusesWith("over 32 times as long"));
  EXPECT_THAT(normalizing(replacing("(a|aa)+$", ""), 1, std::string(80, 'a') + "b"), RefusesWith("match limit"));
  EXPECT_THAT(normalizing(replacing(std::string(70'000, 'a'), ""), 1), RefusesWith("the limit is 65536"));
  const std::string wrapping =
      R"({"post_processor": {"type": "TemplateProcessing", "special_tokens": {"s": {"ids": [1]}}, "single": [)" +
      jinja::repeat(R"({"SpecialToken": {"id": "s"}},)", 1025) + R"({"Sequence": {}}]}})";
  EXPECT_THAT([&] { make(wrapping); }, RefusesWith("more than 1024 tokens"));
}

TEST_F(SmallTokenizer, TokensThatShareAnIdShareTheirMerges) {
  tokens_.emplace_back("b▁");
  EXPECT_EQ(spell(R"({"model": {"vocab": {"x": 4}, "merges": ["b ▁"]}})", "x▁"), "b▁");
}

TEST_F(SmallTokenizer, ReadsSpecialTokensFromBothFiles) {
  EXPECT_EQ(make().eos_id(), std::nullopt);
  folder_.write("tokenizer_config.json", R"({"bos_token": {"content": "<s>"}, "eos_token": "a", "pad_token": null,
                                             "add_bos_token": true})");
  folder_.write("special_tokens_map.json", R"({"eos_token": "</s>"})");
  const Tokenizer tokenizer = make();
  EXPECT_EQ(tokenizer.special_tokens(),
            (std::map<std::string, std::string>{{"bos_token", "<s>"}, {"eos_token", "</s>"}}));
  EXPECT_EQ(tokenizer.bos_id(), 1);
  EXPECT_TRUE(tokenizer.is_special(2));
  EXPECT_FALSE(tokenizer.is_special(3));
}

TEST_F(SmallTokenizer, FindsTheChatTemplateInOrderOfPrecedence) {
  const Tokenizer tokenizer = make();
  const auto find = [&] { return ChatTemplate::from_folder(folder_.path(), tokenizer); };
  EXPECT_FALSE(find());
  folder_.write("chat_template.json", R"({"chat_template": "third"})");
  EXPECT_EQ(find().value().source(), "third");
  folder_.write("tokenizer_config.json", R"({"chat_template": [{"name": "rag", "template": "other"}]})");
  EXPECT_THAT(find, RefusesWith("tokenizer_config.json", "default"));
  folder_.write("tokenizer_config.json", R"({"chat_template": [{"name": "default", "template": "second"}]})");
  EXPECT_EQ(find().value().source(), "second");
  folder_.write("chat_template.jinja", "first");
  EXPECT_EQ(find().value().source(), "first");
}

TEST(ByteLevelTokenizer, RoundTripsAnyText) {
  const Tokenizer tokenizer(kLlama);
  const std::string text = std::string("It's  naïve,\r\n\t日本語 😀 </s>") + '\0' + "end ";
  const Ids ids = tokenizer.encode(text, true);
  EXPECT_EQ(ids.front(), tokenizer.bos_id());
  EXPECT_THAT(ids, testing::Contains(tokenizer.eos_id().value()));
  EXPECT_EQ(tokenizer.decode(ids, false), "<s>" + text);
}

TEST(ByteLevelTokenizer, ReplacesACharacterCutShort) {
  const Tokenizer tokenizer(kLlama);
  Ids ids = tokenizer.encode("a😀", false);
  ids.pop_back();
  EXPECT_EQ(tokenizer.decode(ids, false), "a\uFFFD");
}

TEST(ByteLevelTokenizer, RefusesInvalidUtf8) {
  const Tokenizer tokenizer(kLlama);
  for (const char* text : {"ab\xff", "ab\xc3", "ab\xc0\x80", "ab\xed\xa0\x80", "ab\xf4\x90\x80\x80"}) {
    EXPECT_THAT([&] { tokenizer.encode(text, false); }, RefusesWith("UTF-8", "byte 3"));
  }
}

TEST(ChatTemplate, SeesMessagesSpecialTokensAndVariables) {
  const ChatTemplate chat("{{ bos_token }}{{ messages|tojson }} {{ tools }} {{ add_generation_prompt }}", "test",
                          Tokenizer(kLlama));
  const Json messages = Json::parse(R"([{"role": "user", "content": "hi", "n": [1, 2.0, null]}])");
  EXPECT_EQ(chat.render(messages, true), R"(<s>[{"role": "user", "content": "hi", "n": [1, 2.0, null]}] None True)");
  EXPECT_EQ(chat.render(Json::array(), false, Json::parse(R"({"tools": ["t"]})")), "<s>[] ['t'] False");
  EXPECT_THAT([&] { chat.render("hi", false); }, RefusesWith("must be a list"));
  EXPECT_THAT([&] { chat.render(Json::array({"\xff"}), false); }, RefusesWith("UTF-8"));
}

TEST(ChatTemplate, TakesAConversationOfSeveralMegabytes) {
  const Tokenizer tokenizer(kLlama);
  const ChatTemplate chat("{% for m in messages %}{{ '<s>' + m.role + '\\n' + m.content|trim + '</s>' }}{% endfor %}",
                          "test", tokenizer);
  Json messages = Json::array();
  for (int turn = 0; turn < 5000; ++turn)
    messages.push_back({{"role", "user"}, {"content", jinja::repeat("A word. ", 50)}});
  messages.push_back({{"role", "user"}, {"content", "a" + std::string(2'000'000, ' ') + "b"}});
  const std::string text = chat.render(messages, false);
  EXPECT_GT(text.size(), 4'000'000);
  EXPECT_TRUE(tokenizer.decode(tokenizer.encode(text, false), false) == text);
}

TEST(ChatTemplate, PrintsTheDate) {
  const ChatTemplate chat("{{ strftime_now('%d %b %Y') }}", "test", Tokenizer(kLlama));
  EXPECT_THAT(chat.render(Json::array(), false), testing::MatchesRegex("[0-3][0-9] [A-Z][a-z]{2} [0-9]{4}"));
}

TEST(ChatTemplate, ErrorsNameTheOriginAndTheLine) {
  const Tokenizer tokenizer(kLlama);
  EXPECT_THAT([&] { return ChatTemplate("a\n{# b\n#}\n{{ 1 1 }}\n\n", "t.jinja", tokenizer); },
              RefusesWith("t.jinja, line 4"));
  const ChatTemplate raising("a\n{{ raise_exception('Roles must alternate') }}\nb", "t.jinja", tokenizer);
  EXPECT_THAT([&] { raising.render(Json::array(), false); }, RefusesWith("t.jinja, line 2: Roles must alternate"));
}

TEST(ChatTemplate, RendersAndEncodesOnManyThreads) {
  const Tokenizer tokenizer(kLlama);
  const ChatTemplate chat("{% for i in range(200) %}{{ messages[0] }} {{ loop.index }}\n{% endfor %}", "test",
                          tokenizer);
  const auto work = [&](int seed) { return tokenizer.encode(chat.render(Json::array({seed}), false), true); };
  std::vector<std::future<Ids>> results(8);
  for (int seed = 0; seed < 8; ++seed) results[seed] = std::async(std::launch::async, work, seed);
  for (int seed = 0; seed < 8; ++seed) EXPECT_EQ(results[seed].get(), work(seed));
}

}  // namespace
}  // namespace preftune::text
