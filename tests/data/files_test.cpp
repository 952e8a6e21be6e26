// Formats: what RecordFiles gives for the files that people have.
#include <fmt/ranges.h>
#include <zlib.h>
#include <zstd.h>

#include <nlohmann/json.hpp>
#include <random>

#include "base/random.h"
#include "data/files/arrow_records.h"
#include "data/files_fixture.h"
#include "text/unicode.h"

namespace preftune::data {
namespace {

using Json = nlohmann::ordered_json;
using Texts = std::vector<std::string>;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

const fs::path kArrowFixtures = fs::path(PREFTUNE_SOURCE_DIR) / "tests/data/arrow";

std::string gzipped(std::string text) {
  z_stream stream{};
  EXPECT_EQ(deflateInit2(&stream, 1, Z_DEFLATED, MAX_WBITS + 16, 8, Z_DEFAULT_STRATEGY), Z_OK);
  std::string packed(deflateBound(&stream, text.size()), '\0');
  stream.next_in = reinterpret_cast<Bytef*>(text.data());
  stream.avail_in = text.size();
  stream.next_out = reinterpret_cast<Bytef*>(packed.data());
  stream.avail_out = packed.size();
  EXPECT_EQ(deflate(&stream, Z_FINISH), Z_STREAM_END);
  packed.resize(stream.total_out);
  deflateEnd(&stream);
  return packed;
}

std::string with_zstd(const std::string& text) {
  std::string packed(ZSTD_compressBound(text.size()), '\0');
  packed.resize(ZSTD_compress(packed.data(), packed.size(), text.data(), text.size(), 1));
  return packed;
}

std::string in_utf16(std::string_view text, bool big_endian) {
  std::string bytes;
  const auto put = [&](char32_t unit) {
    bytes += static_cast<char>(big_endian ? unit >> 8 : unit);
    bytes += static_cast<char>(big_endian ? unit : unit >> 8);
  };
  put(0xFEFF);
  for (size_t at = 0; at < text.size();) {
    const char32_t character = text::next_character(text, at);
    if (character > 0xFFFF) put(0xD7C0 + (character >> 10));
    put(character > 0xFFFF ? 0xDC00 + (character & 0x3FF) : character);
  }
  return bytes;
}

std::string repeated(const std::string& text, int times) {
  std::string all;
  for (int i = 0; i < times; ++i) all += text;
  return all;
}

TEST_F(Files, JsonLinesKeepTheirNumbersAndABadLineSpoilsNoOther) {
  const std::string mark = "\xEF\xBB\xBF";
  for (const char* name : {"rows.jsonl", "rows.json", "rows.txt"}) {
    EXPECT_THAT(
        read(name, mark + "{\"a\": \r\n\r\n{\"a\": 1}\n  \n\"text\"\n{\"a\": \"\xFF\"}\n" + mark + "{\"a\": NaN}\n{}"),
        ElementsAre(HasSubstr("line 1: this is not valid JSON"), R"({"a":1})",
                    HasSubstr("line 5: the row is of type string"), AllOf(HasSubstr("line 6"), HasSubstr("UTF-8")),
                    HasSubstr("write null"), "{}"));
  }
}

TEST_F(Files, TheUsualSlipsInJsonAreNamed) {
  EXPECT_THAT(read("a.jsonl", "// Pairs\n{'a': 1}\n{\"a\": 1, }\n{},\n"),
              ElementsAre(HasSubstr("comment"), HasSubstr("double quotes"), HasSubstr("comma"), HasSubstr("comma")));
}

TEST_F(Files, EveryLayoutOfJsonGivesTheSameRows) {
  const std::string list = "[" + pairs_[0] + "," + pairs_[1] + "]";
  for (const std::string& text : Texts{
           list,
           Json::parse(list).dump(2),
           "[\r\n" + pairs_[0] + ",\r\n" + pairs_[1] + ",\r\n]\r\n",
           pairs_[0] + pairs_[1],
           pairs_[0] + "\r" + pairs_[1] + "\r",
           Json::parse(pairs_[0]).dump(1) + "\n" + Json::parse(pairs_[1]).dump(1),
           R"({"version": [1], "data": )" + list + R"(, "about": {"text": "}"}})",
           R"({"0": )" + pairs_[0] + R"(, "1": )" + pairs_[1] + "}",
           R"({"prompt": {"5": "a, b", "9": "c\n\"d\""}, "chosen": {"5": "1", "9": "007"}})",
           R"({"prompt": ["a, b", "c\n\"d\""], "chosen": ["1", "007"]})",
           R"({"columns": ["prompt", "chosen"], "index": [0, 1], "data": [["a, b", "1"], ["c\n\"d\"", "007"]]})",
       }) {
    EXPECT_EQ(read("rows.json", text), pairs_) << text;
  }
}

TEST_F(Files, ARowThatIsAloneInItsFileIsNotTakenForAWrapper) {
  for (const char* row :
       {R"({"messages":[{"role":"user","content":"a"}]})", R"({"prompt":"a","replies":[{"text":"b"}]})",
        R"({"chosen":[{"role":"a","content":"b"}],"rejected":[{"role":"a","content":"c"}]})"}) {
    EXPECT_THAT(read("rows.json", row), ElementsAre(row));
  }
}

TEST_F(Files, BrokenJsonIsNamedByItsPlace) {
  EXPECT_THAT(read("a.json", "[\n{},\n\n{\n'a': 1}]"),
              ElementsAre("{}", HasSubstr("a.json, line 4: this is not valid")));
  EXPECT_THAT(read("a.json", "[{}, 7]"), ElementsAre("{}", HasSubstr("a.json, row 2: the row is of type number")));
  EXPECT_THAT([&] { read("a.json", "[\n{},\n{\"a\": \"b"); }, RefusesWith("a.json, line 3", "ends inside"));
  EXPECT_THAT([&] { read("a.json", "[\n{}\n"); }, RefusesWith("ends inside"));
  EXPECT_THAT([&] { read("a.json", "[\n{}\n{}]"); }, RefusesWith("line 3", "comma"));
  EXPECT_THAT([&] { read("a.json", R"({"train": [{}], "test": [{}]})"); }, RefusesWith("train, test"));
  EXPECT_THAT([&] { read("a.json", R"({"a": [1, 2], "b": [1]})"); }, RefusesWith("row 2", "same rows"));
  EXPECT_THAT([&] { read("a.json", R"({"a": {"0": 1}, "b": {"1": 1}})"); }, RefusesWith("row 1", "same rows"));
}

TEST_F(Files, TablesAsSpreadsheetsSaveThemGiveTheSameRows) {
  for (const char* text : {
           "prompt,chosen\n\"a, b\",1\n\"c\n\"\"d\"\"\",007",
           "\xEF\xBB\xBFprompt,chosen\r\n\"a, b\",1\r\n\r\n,\r\n\"c\r\n\"\"d\"\"\",007\r\n",
           "prompt,chosen\r\"a, b\",1\r\"c\r\"\"d\"\"\",007\r",
           "prompt,chosen\r\"a, b\",1\r\"c\n\"\"d\"\"\",007\r",
           "prompt,chosen\r\r\n\"a, b\",1\r\r\n\"c\n\"\"d\"\"\",007\r\r\n",
           "prompt;chosen;\na, b;1;\n\"c\n\"\"d\"\"\";007\n",
           "sep=|\nprompt|chosen\na, b|1\n\"c\n\"\"d\"\"\"|007\n",
           "Pairs, final\nMade in May\t\n\nprompt\tchosen\na, b\t1\n\"c\n\"\"d\"\"\"\t007\n",
           "Text,\n\"prompt\", \"chosen\"\n\"a, b\", 1\n\"c\n\"\"d\"\"\", \"007\"\n",
           ",prompt,chosen\n0,\"a, b\",1\n,prompt,chosen\n1,\"c\n\"\"d\"\"\",007\n",
       }) {
    EXPECT_EQ(read("rows.csv", text), pairs_) << text;
  }
  EXPECT_THAT(read("a.csv", "Title;;\nq;good;bad\ntext;2;3\n"), ElementsAre(R"({"q":"text","good":"2","bad":"3"})"));
  EXPECT_THAT(read("a.csv", "prompt\nA, b\n\"c, d\"\n"), ElementsAre(R"({"prompt":"A, b"})", R"({"prompt":"c, d"})"));
  EXPECT_THAT(read("a.tsv", "q\ta\n\"So\" it is\t 5\" \n"), ElementsAre(R"({"q":"\"So\" it is","a":" 5\" "})"));
}

TEST_F(Files, ALaterHeaderIsFollowed) {
  EXPECT_THAT(read("joined.csv", "prompt,chosen\nQ,A\n Chosen,id,PROMPT\nB,7,R\nchosen,8,chosen\n"),
              ElementsAre(R"({"prompt":"Q","chosen":"A"})", R"({"Chosen":"B","id":"7","PROMPT":"R"})",
                          R"({"Chosen":"chosen","id":"8","PROMPT":"chosen"})"));
}

TEST_F(Files, ABadRowOfATableIsNamedByItsLine) {
  EXPECT_THAT(read("a.csv", "prompt,chosen\n\"a\nb\"\n1,2,3\n\"a\"b,c\ncaf\xE9,1\n1,\n"),
              ElementsAre(HasSubstr("line 2: the row has 1 cell"), HasSubstr("line 4: the row has 3 cells"),
                          HasSubstr("line 5: text follows"), HasSubstr("line 6: the text is not UTF-8"),
                          R"({"prompt":"1","chosen":""})"));
  EXPECT_THAT([&] { read("a.csv", "prompt,chosen\n1,2\n\"3,4\n5,6\n"); }, RefusesWith("line 3", "never closed"));
  EXPECT_THAT([&] { read("a.csv", "prompt,chosen,chosen\n"); }, RefusesWith("line 1", "two columns \"chosen\""));
}

TEST_F(Files, OnlyACellOfMessagesBecomesAList) {
  const auto cell = [&](const std::string& text) {
    std::string quoted;
    for (const char letter : text) quoted.append(letter == '"' ? 2 : 1, letter);
    return read("a.csv", "text\n\"" + quoted + "\"\n").at(0);
  };
  const std::string list = R"([{"role":"user","content":"It's \"\u00e9\"\n\\"},{"role":"tool","content":null}])";
  const std::string row = Json({{"text", Json::parse(list)}}).dump();
  for (const char* between : {", ", "\n "}) {
    EXPECT_EQ(
        cell(fmt::format(R"([{{'role': "user", 'content': 'It\'s "\xe9"\n\\'}}{}{{'role': 'tool', 'content': None}}])",
                         between)),
        row);
  }
  EXPECT_EQ(cell(list), row);
  for (const char* text : {"[1, 2]", "[]", R"([{"name": "a"}])", "true", "1e3"})
    EXPECT_EQ(cell(text), Json({{"text", text}}).dump());
  EXPECT_THAT(cell(list.substr(0, 30)), HasSubstr("line 2: \"text\": it starts as a list of messages"));
}

TEST_F(Files, ACompressedFileThatIsCutAnywhereIsRefused) {
  for (const std::string& packed : {gzipped(pairs_[0] + "\n"), with_zstd(pairs_[0] + "\n")}) {
    for (size_t kept = 1; kept < packed.size(); ++kept) {
      EXPECT_THAT([&] { read("a.jsonl.gz", packed + packed.substr(0, kept)); }, RefusesWith("cut short")) << kept;
    }
    EXPECT_THAT([&] { read("a.jsonl", packed + "and more"); }, RefusesWith("cannot be decompressed"));
  }
}

TEST_F(Files, OtherFormatsAreRefusedByName) {
  EXPECT_THAT([&] { read("a.parquet", "version https://git-lfs.example/spec/v1\n"); }, RefusesWith("git lfs pull"));
  EXPECT_THAT([&] { read("a.csv", "PK\x03\x04"); }, RefusesWith("Excel"));
  EXPECT_THAT([&] { read("a.csv", in_utf16("a,b", false).substr(2)); }, RefusesWith("UTF-16"));
  EXPECT_THAT([&] { read("a.csv", gzipped(gzipped("a,b"))); }, RefusesWith("twice"));
  EXPECT_THAT([&] { read("a.parquet", "prompt,chosen\n"); }, RefusesWith("a.parquet", "does not start"));
}

TEST_F(Files, PastALimitTheFileIsRefused) {
  const std::string letters = repeated(with_zstd(std::string(1 << 20, 'a')), 66);
  EXPECT_THAT([&] { read("a.jsonl", with_zstd("{}\n{\"a\": \"") + letters); }, RefusesWith("line 2", "64"));
  EXPECT_THAT([&] { read("a.json", with_zstd("[\n{\"a\": \"") + letters); }, RefusesWith("line 2", "64"));
  EXPECT_THAT([&] { read("a.csv", with_zstd("a,b\n\"") + letters); }, RefusesWith("line 2", "64"));
  EXPECT_THAT([&] { read("a.csv", "a,b\n" + repeated("1,", 20000)); }, RefusesWith("line 2", "16384 cells"));
  RecordFiles bomb({.training = {{write("a.jsonl", repeated(with_zstd(std::string(1 << 20, 'a') + "\n"), 300))}}},
                   Part::kTraining);
  EXPECT_THAT(
      [&] {
        while (bomb.next()) continue;
      },
      RefusesWith("1000 times"));
  const std::string deep = "{\"a\":" + std::string(100000, '[') + std::string(100000, ']') + "}";
  for (const std::string& text : {deep, "[" + deep + "]"})
    EXPECT_THAT(read("a.jsonl", text), ElementsAre(HasSubstr("nested")));
}

// Rows of awkward text, written in a layout, an encoding and a compression that the seed picks.
class RandomFile {
 public:
  RandomFile(uint32_t seed, int longest) : random_(seed) {
    for (int row = 2 + pick(6); row > 0; --row)
      rows.push_back({{"prompt", "p" + words(longest)}, {"chosen", words(9)}});
    const std::string end = pick(2) == 0 ? "\n" : "\r\n";
    const int layout = pick(4);
    name = layout == 0 ? "a.jsonl" : layout == 1 ? "a.json" : "a.csv";
    if (layout == 0) {
      for (const Json& row : rows) bytes += row.dump(-1, ' ', pick(2) == 0) + repeated(end, 1 + pick(2));
    } else if (layout == 1) {
      bytes = (pick(2) == 0 ? rows : Json{{"rows", rows}}).dump(pick(3) - 1);
    } else {
      const char separator = ",;\t|"[pick(4)];
      bytes = repeated("A title" + end, pick(2)) + "prompt" + separator + "chosen" + end;
      for (const Json& row : rows)
        bytes += cell(row["prompt"], separator) + separator + cell(row["chosen"], separator) + end;
    }
    if (const int encoding = pick(4); encoding < 2) bytes = in_utf16(bytes, encoding == 0);
    if (const int compression = pick(3); compression > 0) {
      const auto pack = [&](const std::string& text) { return compression == 1 ? gzipped(text) : with_zstd(text); };
      const int cut = pick(bytes.size());
      bytes = pack(bytes.substr(0, cut)) + pack(bytes.substr(cut));
    }
  }

  int pick(size_t count) { return static_cast<int>(random_() % count); }

  Json rows = Json::array();
  std::string name;
  std::string bytes;

 private:
  std::string words(int most) {
    static const Texts pieces{"a",  " ", ",", ";", "\t", "|", "\"", "\\",
                              "\n", "{", "}", "[", "]",  ":", "é",  "\U0001F600"};
    std::string text;
    for (int count = pick(most); count > 0; --count) text += pieces[pick(pieces.size())];
    return text;
  }

  std::string cell(const std::string& text, char separator) {
    if (text.find_first_of({separator, '"', '\n'}) == std::string::npos && pick(2) == 0) return text;
    std::string quoted = "\"";
    for (const char letter : text) quoted.append(letter == '"' ? 2 : 1, letter);
    return quoted + '"';
  }

  std::mt19937 random_;
};

TEST_F(Files, AnyRowsComeBackFromAnyFormat) {
  for (uint32_t seed = 0; seed < 400; ++seed) {
    const RandomFile file(seed, seed % 80 == 0 ? 150'000 : 20);  // The long ones cross the readers' blocks.
    Texts expected;
    for (const Json& row : file.rows) expected.push_back(row.dump());
    ASSERT_TRUE(read(file.name, file.bytes) == expected) << "seed " << seed;
  }
}

TEST_F(Files, ADamagedFileGivesRowsOrARefusalThatNamesIt) {
  int refused = 0;
  constexpr int kSeeds = 800;
  for (uint32_t seed = 0; seed < kSeeds; ++seed) {
    RandomFile file(seed, 20);
    for (int faults = 1 + file.pick(3); faults > 0 && !file.bytes.empty(); --faults) {
      const int at = file.pick(file.bytes.size());
      file.bytes.replace(at, file.pick(3), file.pick(2), "\"\\,\n{}[]\0\xFF"[file.pick(10)]);
    }
    try {
      read(file.name, file.bytes);
    } catch (const InputError& failure) {
      ASSERT_THAT(failure.what(), HasSubstr(file.name)) << "seed " << seed;
      ++refused;
    }
  }
  EXPECT_THAT(refused, AllOf(testing::Gt(0), testing::Lt(kSeeds)));
}

TEST_F(Files, ParquetAndArrowGiveTheRowsThatPyarrowReads) {
  if (!fs::exists(arrow_module())) {
    EXPECT_THAT([] { read(kArrowFixtures / "rows.parquet"); }, RefusesWith("is Parquet", "JSON Lines"));
    GTEST_SKIP() << "this build has no Arrow";
  }
  const Texts expected = read(kArrowFixtures / "rows.jsonl");
  for (const char* name : {"rows.parquet", "file.arrow", "stream.arrow"}) {
    const std::string bytes = read_file(kArrowFixtures / name);
    EXPECT_EQ(read("unnamed", bytes), expected) << name;
    EXPECT_THAT(read({.training = {{kArrowFixtures / name, "train[-1:]"}}}), ElementsAre(expected.back()));
    EXPECT_THAT([&] { read(name, bytes.substr(0, bytes.size() - 30)); }, RefusesWith(name, "cannot be read"));
  }
  fs::copy(kArrowFixtures / "saved", folder_.path(), fs::copy_options::recursive);
  fs::copy(kArrowFixtures / "stream.arrow", folder_.path() / "train/cache-1.arrow");
  EXPECT_EQ(ids("train+test"), "0 1 2 3");
  EXPECT_EQ(ids({.training = {{folder_.path() / "test"}}}), "3");
  write("test/state.json", R"({"_data_files": [{"filename": "../train/cache-1.arrow"}]})");
  EXPECT_THAT([&] { ids("test"); }, RefusesWith("state.json", "not in its folder"));
}

TEST_F(Files, AnArrowStreamWithoutItsEndMarkerIsRefused) {
  if (!fs::exists(arrow_module())) GTEST_SKIP() << "this build has no Arrow";
  const std::string whole = read_file(kArrowFixtures / "stream.arrow");
  const std::string unmarked = whole.substr(0, whole.size() - 8);
  EXPECT_FALSE(read("closed.arrow", whole).empty());
  EXPECT_THAT([&] { read("open.arrow", unmarked); }, RefusesWith("open.arrow", "no end marker"));
  fs::copy(kArrowFixtures / "saved", folder_.path(), fs::copy_options::recursive);
  write("test/data-00000-of-00001.arrow", unmarked);
  EXPECT_THAT([&] { ids("test"); }, RefusesWith("data-00000-of-00001.arrow", "cut short"));
}

}  // namespace
}  // namespace preftune::data
