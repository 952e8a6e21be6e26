#include "data/ranking.h"

#include <algorithm>
#include <array>
#include <map>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "data/cells.h"
#include "data/columns.h"

namespace preftune::data {

using Json = nlohmann::ordered_json;

Ranking ranking_of(const Json& row) {
  const std::string_view name = replies_column(row);
  const Json& replies = column(row, name);
  if (!replies.is_array()) throw InputError("\"{}\" is of type {}, where a list is needed", name, replies.type_name());
  std::string_view order_name = has_column(row, "scores") ? "scores" : "ranks";
  if (!has_column(row, order_name) && has_column(row, "ratings")) order_name = "ratings";
  const bool scored = order_name != "ranks";
  const Json& order = column(row, order_name);
  const auto is_number = [](const Json& value) { return number_in(value).has_value(); };
  if (!order.is_null() &&
      (!order.is_array() || order.size() != replies.size() || !std::all_of(order.begin(), order.end(), is_number))) {
    throw InputError("\"{}\" must list one number for each of the {} in \"{}\"", order_name, replies.size(), name);
  }
  std::map<double, const Json*> by_rank;
  for (size_t i = 0; i < replies.size(); ++i) {
    check_text(replies[i], fmt::format("item {} of \"{}\"", i + 1, name));
    const double rank = order.is_null() ? static_cast<double>(i) : *number_in(order[i]);
    by_rank.emplace(scored ? -rank : rank, &replies[i]);
  }
  Ranking ranking{.tied = by_rank.size() < replies.size()};
  for (const auto& [rank, reply] : by_rank) ranking.replies.push_back(reply);
  return ranking;
}

bool is_tied_pair(const Json& row) {
  constexpr auto kRatings = std::to_array<std::pair<std::string_view, std::string_view>>({
      {"score_chosen", "score_rejected"},
      {"chosen_score", "rejected_score"},
      {"chosen_rating", "rejected_rating"},
      {"chosen-rating", "rejected-rating"},
      {"chosen_avg_rating", "rejected_avg_rating"},
  });
  return column(row, "status") == "tie" || std::ranges::any_of(kRatings, [&](const auto& names) {
           const std::optional<double> rating = number_in(column(row, names.first));
           return rating && rating == number_in(column(row, names.second));
         });
}

}  // namespace preftune::data
