#include "rl/reward_rows.h"

#include <map>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "data/columns.h"
#include "data/cutting.h"
#include "data/files/json_lines.h"
#include "data/forms/adapt.h"

namespace preftune::rl {
namespace {

using Json = nlohmann::ordered_json;

// Empty if the record is one text.
data::Answers listed_answers(const Json& record) {
  if (data::has_column(record, "completion")) return {};
  if (data::suits(record, data::RowShape::kPair, ""))
    return {&data::text_column(record, "chosen"), &data::text_column(record, "rejected")};
  const std::string_view name = data::replies_column(record);
  if (name.empty()) return {};
  const Json& replies = data::column(record, name);
  if (!replies.is_array() || replies.empty()) throw InputError("\"{}\" must list at least one reply", name);
  data::Answers answers;
  for (const Json& reply : replies) {
    data::check_text(reply, fmt::format("item {} of \"{}\"", answers.size() + 1, name));
    answers.push_back(&reply);
  }
  return answers;
}

Json in_trl_columns(Json record, const data::RowEncoder& encoder, const data::ColumnMapping& mapping) {
  data::map_columns(record, mapping);
  data::FormTarget target = data::target_for(encoder);
  target.as_listed = true;
  if (data::has_column(record, "completion") || !data::suits(record, data::RowShape::kRanking, ""))
    target.shape = data::RowShape::kCompletion;
  return std::move(data::adapt(std::move(record), mapping, target).records.front());
}

}  // namespace

RewardTexts reward_texts(std::string_view record, const data::RowEncoder& encoder, const data::LengthLimits& limits,
                         const data::ColumnMapping& mapping) {
  const Json columns = in_trl_columns(data::parse_json_line(record), encoder, mapping);
  const data::Answers answers = listed_answers(columns);
  const data::RowRenderer renderer(columns, encoder.chat_format(), {.is_scored = true});
  const data::RowText text = answers.empty() ? renderer.only_text() : renderer.prompt_with(answers);
  data::Example whole = encoder.encode_row(text);
  RewardTexts texts{.listed = !answers.empty()};
  for (size_t i = 0; i < whole.completions.size(); ++i) {
    data::Example& row = texts.rows.emplace_back(
        data::Example{.prompt = whole.prompt, .completions = {std::move(whole.completions[i])}});
    const data::Cuts cuts = data::cut_to_fit(row, text.with_only(i), encoder, limits, /*for_reward=*/true);
    texts.cut |= cuts.prompt || cuts.answer;
  }
  return texts;
}

DistinctTexts distinct_texts(const std::vector<data::Example>& rows) {
  DistinctTexts distinct;
  std::map<data::Tokens, size_t> place_of;
  for (const data::Example& row : rows) {
    data::Tokens text = row.prompt;
    text.insert(text.end(), row.completions.front().tokens.begin(), row.completions.front().tokens.end());
    const auto [entry, is_new] = place_of.try_emplace(std::move(text), distinct.rows.size());
    if (is_new) distinct.rows.push_back(row);
    distinct.places.push_back(entry->second);
  }
  return distinct;
}

std::vector<data::Example> share_prompts(std::vector<data::Example> rows, int64_t most_tokens) {
  std::vector<data::Example> joined;
  for (data::Example& row : rows) {
    const int64_t added = row.tokens() - std::ssize(row.prompt);
    if (joined.empty() || joined.back().prompt != row.prompt || joined.back().tokens() + added > most_tokens) {
      joined.push_back(std::move(row));
    } else {
      std::ranges::move(row.completions, std::back_inserter(joined.back().completions));
    }
  }
  return joined;
}

}  // namespace preftune::rl
