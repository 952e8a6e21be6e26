#include "generate/pass.h"

namespace preftune::generate {

Range Pass::add_pages(std::span<const int32_t> pages, int64_t count) {
  const int64_t first = std::ssize(tokens.pages) * op::kPageTokens;
  tokens.pages.insert(tokens.pages.end(), pages.begin(), pages.end());
  return {first, first + count};
}

void Pass::append(std::span<const int32_t> added, int32_t state_row, Range earlier, Range prefix) {
  const auto before = static_cast<int32_t>(earlier.size());
  tokens.append(added,
                {.key_begin = static_cast<int32_t>(prefix.begin), .key_count = static_cast<int32_t>(prefix.size())});
  for (int32_t& position : std::span(tokens.positions).last(added.size())) position += before;
  tokens.segments.back().key_begin = static_cast<int32_t>(earlier.begin);
  tokens.segments.back().key_count += before;
  tokens.state_rows.push_back(state_row);
}

void Pass::draw_next(Draw draw) {
  const int32_t source = static_cast<int32_t>(tokens.ids.size()) - 1;
  if (sources.empty() || sources.back() != source) sources.push_back(source);
  rows.push_back(static_cast<int32_t>(sources.size()) - 1);
  draws.push_back(draw);
}

}  // namespace preftune::generate
