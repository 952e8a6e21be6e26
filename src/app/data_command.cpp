#include <algorithm>
#include <nlohmann/json.hpp>

#include "app/commands.h"
#include "app/length_report.h"
#include "app/read_settings.h"
#include "base/error.h"
#include "base/output.h"
#include "base/words.h"
#include "cli/data_options.h"
#include "cli/source_options.h"
#include "data/files/json_lines.h"
#include "data/row_collector.h"
#include "data/row_shapes.h"
#include "datasets/load_dataset.h"

namespace preftune::app {
namespace {

using Json = nlohmann::ordered_json;

constexpr int64_t kRowsShown = 3;

void dump(const data::Example& row, data::RowShape shape) {
  Json line{{"prompt_ids", row.prompt}};
  if (row.ranked) {
    for (const data::Completion& reply : row.completions) line["replies_ids"].push_back(reply.tokens);
  } else if (row.completions.size() == 2) {
    line["chosen_ids"] = row.completions[data::kChosen].tokens;
    line["rejected_ids"] = row.completions[data::kRejected].tokens;
    if (row.margin != 0) line["margin"] = row.margin;
  } else if (row.completions.size() == 1) {
    line["completion_ids"] = row.completions.front().tokens;
  }
  if (shape == data::RowShape::kUnpaired) line["label"] = row.desirable;
  if (shape == data::RowShape::kCompletion) {
    const data::Completion& completion = row.completions.front();
    std::vector<int> mask(completion.size(), 1);
    std::copy(completion.loss_mask.begin(), completion.loss_mask.end(), mask.begin());
    line["loss_mask"] = mask;
  }
  print_result(line.dump());
}

std::string title_of(const data::Example& row, size_t answer, data::RowShape shape) {
  if (row.ranked) return fmt::format("reply {}", answer + 1);
  if (row.completions.size() == 2) return answer == data::kChosen ? "chosen" : "rejected";
  if (shape == data::RowShape::kUnpaired) return row.desirable ? "desirable" : "undesirable";
  return "completion";
}

void show(const data::Example& row, data::RowShape shape, bool prompt_is_trained, const text::Tokenizer& tokenizer) {
  print_result(fmt::format("\nline {}{}", row.line, row.margin == 0 ? "" : fmt::format(", margin {}", row.margin)));
  const auto part = [&](const std::string& title, std::span<const int32_t> tokens, bool trained) {
    // As a JSON string, so that spaces and line ends at the prompt's end can be seen.
    print_result(fmt::format("{} {:<11} {:>5} {:<6}  {}", trained ? '*' : ' ', title, tokens.size(),
                             tokens.size() == 1 ? "token" : "tokens", Json(tokenizer.decode(tokens, false)).dump()));
  };
  part("prompt", row.prompt, prompt_is_trained);
  for (size_t i = 0; i < row.completions.size(); ++i) {
    const std::span<const int32_t> answer = row.completions[i].tokens;
    const auto trained = [&](size_t at) {
      return shape == data::RowShape::kRanking ? at + 1 == answer.size() : row.completions[i].has_loss_at(at);
    };
    for (size_t begin = 0, end = 0; begin < answer.size(); begin = end) {
      while (end < answer.size() && trained(end) == trained(begin)) ++end;
      part(begin == 0 ? title_of(row, i, shape) : "", answer.subspan(begin, end - begin), trained(begin));
    }
  }
}

void report(const data::StoredRows& rows, data::RowShape shape, bool prompt_is_trained,
            const text::Tokenizer& tokenizer) {
  for (int64_t i = 0; i < rows.size() && i < kRowsShown; ++i)
    show(rows.store->row(i), shape, prompt_is_trained, tokenizer);
  if (shape != data::RowShape::kPrompt) {
    print_result(shape == data::RowShape::kRanking ? "\n* the reward is read here" : "\n* these tokens are trained");
  }
  print_result("\n" + length_report(rows.summary().lengths), "");
}

void refuse_if_any_is_bad(const std::vector<data::StoredRows>& parts) {
  const auto first = std::ranges::find_if(parts, [](const data::StoredRows& part) { return !part.skipped.empty(); });
  if (first == parts.end()) return;
  size_t others = 0;
  for (const data::StoredRows& part : parts) others += part.skipped.size();
  if (--others == 0) data::refuse_bad_row(first->skipped.front());
  throw InputError("{} Fix it and the {} listed above, or set skip_bad_rows.", first->skipped.front(),
                   counted(others, "other bad row"));
}

// The shape that most of the first records have.
data::RowShape usual_shape(const data::DatasetSettings& settings) {
  constexpr int kRecordsSeen = 100;
  data::RecordFiles files(settings, data::Part::kTraining);
  std::map<std::optional<data::RowShape>, int> votes;
  std::optional<data::Record> record;
  for (int i = 0; i < kRecordsSeen && (record = files.next()); ++i) {
    try {
      ++votes[data::shape_of_record(data::parse_json_line(record->json), settings.training[record->source].mapping,
                                    settings.text_field)];
    } catch (const InputError&) {
      ++votes[std::nullopt];  // Reading the rows says what is wrong with it.
    }
  }
  votes.erase(std::nullopt);
  if (votes.empty()) return data::RowShape::kPair;
  return *std::ranges::max_element(votes, {}, [](const auto& entry) { return entry.second; })->first;
}

data::DatasetSettings settings_for_rows(const cli::Options& options) {
  cli::require_training_sources(options);
  options.refuse_those_of_other_objectives();
  if (options.given("objective")) return cli::dataset_settings(options);
  // Prompts put the fewest demands on the length limits.
  return cli::dataset_settings(options, usual_shape(cli::dataset_settings(options, data::RowShape::kPrompt)));
}

}  // namespace

void run_data(const parallel::World& world, const cli::Options& options) {
  load::ModelSettings model;
  data::DatasetSettings settings;
  world.run_and_agree([&] {
    model = model_settings(options);
    settings = settings_for_rows(options);
  });
  const load::ModelSource source = load::open_model(world, model, hf::ModelParts::kTokenizer);
  std::vector<data::StoredRows> parts;
  parts.push_back(datasets::load_dataset(world, source, settings, data::Part::kTraining, datasets::BadRows::kListAll));
  // The held-out rows are checked and counted too.
  if (settings.has_held_out())
    parts.push_back(datasets::load_dataset(world, source, settings, data::Part::kHeldOut, datasets::BadRows::kListAll));
  world.on_first_rank([&] {
    const data::StoredRows& rows = parts.front();
    if (!options.boolean("dump"))
      report(rows, settings.shape, options.text("objective") == "orpo", source.encoder->tokenizer());
    if (!settings.skip_bad_rows) refuse_if_any_is_bad(parts);
    for (int64_t i = 0; options.boolean("dump") && i < rows.size(); ++i) dump(rows.store->row(i), settings.shape);
  });
}

}  // namespace preftune::app
