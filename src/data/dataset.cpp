#include "data/dataset.h"

#include <algorithm>
#include <iterator>

#include "data/row_bytes.h"

namespace preftune::data {

void Dataset::append(Dataset more) {
  std::ranges::move(more.rows, std::back_inserter(rows));
  std::ranges::move(more.remarks, std::back_inserter(remarks));
  std::ranges::move(more.skipped, std::back_inserter(skipped));
  for (const auto& [form, count] : more.forms) forms[form] += count;
}

std::string Dataset::serialize() const { return to_bytes(rows, remarks, skipped, forms); }

void Dataset::append_serialized(std::string_view bytes) {
  Dataset more;
  from_bytes(bytes, more.rows, more.remarks, more.skipped, more.forms);
  append(std::move(more));
}

}  // namespace preftune::data
