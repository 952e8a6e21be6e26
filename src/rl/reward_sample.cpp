#include <nlohmann/json.hpp>

#include "rl/reward_command.h"

namespace preftune::rl {

std::string reward_sample(std::string_view row, std::string_view completion, std::span<const int32_t> ids) {
  using Json = nlohmann::ordered_json;
  Json columns = Json::parse(row, nullptr, /*allow_exceptions=*/false);
  require(columns.is_object() && columns.contains("prompt"), "a sample's row is an object with a prompt");
  columns["completion"] = completion;
  if (!ids.empty()) columns["completion_ids"] = std::vector(ids.begin(), ids.end());
  // In ASCII, so that neither a program's locale nor its idea of a line end matters.
  return columns.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

}  // namespace preftune::rl
