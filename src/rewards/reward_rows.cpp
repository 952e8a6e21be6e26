#include "rewards/reward_rows.h"

#include <map>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "data/columns.h"
#include "data/cutting.h"
#include "data/files/json_lines.h"
#include "data/forms/adapt.h"

namespace preftune {
namespace {

using Json = nlohmann::ordered_json;

// Empty if the record is one text.
Answers listed_answers(const Json& record) {
  if (has_column(record, "completion")) return {};
  if (suits(record, RowShape::kPair, "")) return {&text_column(record, "chosen"), &text_column(record, "rejected")};
  const std::string_view name = replies_column(record);
  if (name.empty()) return {};
  const Json& replies = column(record, name);
  if (!replies.is_array() || replies.empty()) throw InputError("\"{}\" must list at least one reply", name);
  Answers answers;
  for (const Json& reply : replies) {
    check_text(reply, fmt::format("item {} of \"{}\"", answers.size() + 1, name));
    answers.push_back(&reply);
  }
  return answers;
}

Json in_trl_columns(Json record, const RowEncoder& encoder, const ColumnMapping& mapping) {
  map_columns(record, mapping);
  FormTarget target = target_for(encoder);
  target.as_listed = true;
  if (has_column(record, "completion") || !suits(record, RowShape::kRanking, "")) target.shape = RowShape::kCompletion;
  return std::move(adapt(std::move(record), mapping, target).records.front());
}

}  // namespace

RewardTexts reward_texts(std::string_view record, const RowEncoder& encoder, const LengthLimits& limits,
                         const ColumnMapping& mapping) {
  const Json columns = in_trl_columns(parse_json_line(record), encoder, mapping);
  const Answers answers = listed_answers(columns);
  const RowRenderer renderer(columns, encoder.chat_format(), {.is_scored = true});
  const RowText text = answers.empty() ? renderer.only_text() : renderer.prompt_with(answers);
  Row whole = encoder.encode_row(text);
  RewardTexts texts{.listed = !answers.empty()};
  for (size_t i = 0; i < whole.answers.size(); ++i) {
    Row& row = texts.rows.emplace_back(Row{.prompt = whole.prompt, .answers = {std::move(whole.answers[i])}});
    const Cuts cuts = cut_to_fit(row, text.with_only(i), encoder, limits, /*for_reward=*/true);
    texts.cut |= cuts.prompt || cuts.answer;
  }
  return texts;
}

DistinctTexts distinct_texts(const std::vector<Row>& rows) {
  DistinctTexts distinct;
  std::map<Tokens, size_t> place_of;
  for (const Row& row : rows) {
    Tokens text = row.prompt;
    text.insert(text.end(), row.answers.front().begin(), row.answers.front().end());
    const auto [entry, is_new] = place_of.try_emplace(std::move(text), distinct.rows.size());
    if (is_new) distinct.rows.push_back(row);
    distinct.places.push_back(entry->second);
  }
  return distinct;
}

std::vector<Row> share_prompts(std::vector<Row> rows, int64_t most_tokens) {
  std::vector<Row> joined;
  for (Row& row : rows) {
    const int64_t added = row.tokens() - std::ssize(row.prompt);
    if (joined.empty() || joined.back().prompt != row.prompt || joined.back().tokens() + added > most_tokens) {
      joined.push_back(std::move(row));
    } else {
      std::ranges::move(row.answers, std::back_inserter(joined.back().answers));
    }
  }
  return joined;
}

}  // namespace preftune
