#include <nlohmann/json.hpp>

#include "app/commands.h"
#include "app/read_settings.h"
#include "base/output.h"
#include "train/load_dataset.h"

namespace preftune {
namespace {

constexpr size_t kRowsShown = 3;

void dump(const Row& row) {
  print_result(nlohmann::ordered_json{
      {"prompt_ids", row.prompt}, {"chosen_ids", row.answers[kChosen]}, {"rejected_ids", row.answers[kRejected]}}
                   .dump());
}

void show(const Row& row, const Tokenizer& tokenizer) {
  print_result(fmt::format("\nline {}", row.line));
  const auto part = [&](const char* title, const Tokens& tokens) {
    // As a JSON string, so that spaces and line ends at the seam can be seen.
    print_result(fmt::format("  {:<8} {:>5} tokens  {}", title, tokens.size(),
                             nlohmann::json(tokenizer.decode(tokens, false)).dump()));
  };
  part("prompt", row.prompt);
  part("chosen", row.answers[kChosen]);
  part("rejected", row.answers[kRejected]);
}

}  // namespace

void run_data(const World& world, const Options& options) {
  ModelSettings model;
  DatasetSettings settings;

  world.together([&] {
    model = model_settings(options);
    settings = dataset_settings(options);
    options.required("dataset_name");
  });
  const ModelSource source = open_model(world, model, ModelParts::kTokenizer);
  const Dataset dataset = load_dataset(world, source, settings, Part::kTraining);
  world.on_first_rank([&] {
    if (options.boolean("dump")) {
      for (const Row& row : dataset.rows) dump(row);
      return;
    }
    for (size_t i = 0; i < dataset.rows.size() && i < kRowsShown; ++i)
      show(dataset.rows[i], source.encoder->tokenizer());
  });
}

}  // namespace preftune
