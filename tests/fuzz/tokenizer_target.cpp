#include <numeric>

#include "fuzz/input.h"
#include "fuzz/targets.h"
#include "text/tokenizer.h"
#include "text/tokenizer_config.h"
#include "text/unicode.h"

namespace preftune::fuzz {
namespace {

void check_decoding(const text::Tokenizer& tokenizer, const std::vector<int32_t>& ids, bool skip_special_tokens) {
  require(text::find_invalid_utf8(tokenizer.decode(ids, skip_special_tokens)) == std::string::npos,
          "the text is UTF-8");
}

}  // namespace

void run_tokenizer(std::string_view input) {
  const TemporaryFolder folder;
  put_file(folder, "tokenizer.json", take_part(input));
  const std::string text = text::repair_utf8(take_part(input));
  for (const char* name : {"tokenizer_config.json", "special_tokens_map.json"}) {
    if (!input.empty()) put_file(folder, name, take_part(input));
  }
  const text::Tokenizer tokenizer(folder.path());
  static_cast<void>(text::read_chat_template(folder.path()));

  const std::vector<int32_t> ids = tokenizer.encode(text, false);
  require(std::ranges::all_of(ids, [&](int32_t id) { return id >= 0 && id < tokenizer.size(); }),
          "the ids are those of tokens");
  // The second encoding meets the words that the first has left in the cache.
  const std::vector<int32_t> wrapped = tokenizer.encode(text, true);
  require(ids.empty() || !std::ranges::search(wrapped, ids).empty(), "special tokens only surround the text");
  check_decoding(tokenizer, wrapped, false);
  const std::string longer = text + "<s>a";
  require(tokenizer.encode_all(std::vector<std::string_view>{longer, text}, true).back() == wrapped,
          "a text encodes as it does alone");

  std::vector<int32_t> first_ids(24);
  std::iota(first_ids.begin(), first_ids.end(), -1);
  check_decoding(tokenizer, first_ids, true);
}

}  // namespace preftune::fuzz
