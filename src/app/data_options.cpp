#include <array>

#include "app/read_settings.h"
#include "base/error.h"

namespace preftune {
namespace {

using enum ValueKind;

// clang-format off
constexpr auto kRows = std::to_array<Option>({
    {"dataset_name", kText, "", kRecipe, "A JSON Lines file of preference pairs. Required for training."},
    {"eval_dataset_name", kText, "", kRecipe, "A held-out file of the same kind.", "",
     "eval_dataset eval_file validation_file"},
    {"max_length", kSize, "1024", kRecipe, "The most tokens in a prompt and one answer. Longer rows are cut."},
    {"max_prompt_length", kSize, "auto", kRecipe,
     "What a prompt keeps of its newest tokens when a row is too long. auto: half of max_length.", "auto"},
    {"shuffle", kBoolean, "true", kRecipe, "Draw a new order of the rows for each epoch."},
    {"skip_bad_rows", kBoolean, "false", kRecipe, "Name and leave out malformed rows, instead of refusing the file."},
    {"dump", kBoolean, "false", kData, "Print a JSON line for each row, with prompt_ids, chosen_ids and rejected_ids."},
});
// clang-format on

}  // namespace

std::span<const Option> data_options() { return kRows; }

DatasetSettings dataset_settings(const Options& options) {
  const int64_t row = options.integer("max_length");
  if (row < 2) options.refuse("max_length", "but a prompt and an answer need a token each.");
  const int64_t prompt = options.integer_unless_auto("max_prompt_length").value_or(row / 2);
  if (prompt >= row) {
    options.refuse("max_prompt_length",
                   fmt::format("which leaves no room for an answer in max_length {}. Lower it.", row));
  }
  return {{row, prompt},
          options.boolean("skip_bad_rows"),
          RowShape::kPair,
          options.text("dataset_name"),
          options.text("eval_dataset_name")};
}

}  // namespace preftune
