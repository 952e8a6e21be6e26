#include "train/load_dataset.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"

namespace preftune {
namespace {

constexpr size_t kMostBadRowsShown = 10;

void announce(const Dataset& dataset, const std::filesystem::path& file, const LengthLimits& limits,
              std::string_view title) {
  log_info("{:<10} {}: {} rows, {} tokens", title, file.string(), format_count(std::ssize(dataset.rows)),
           format_count(dataset.tokens()));
  if (dataset.cut_prompts > 0 || dataset.cut_answers > 0) {
    log_info("           cut to max_length {}: the prompt of {} rows, an answer of {} rows", limits.row,
             format_count(dataset.cut_prompts), format_count(dataset.cut_answers));
  }
  const auto bare = std::ranges::count_if(dataset.rows, [](const Row& row) { return row.prompt.size() == 1; });
  if (bare > 0 && limits.prompt > 1) {
    log_warning("{} rows have no prompt, or one of a single token. A prompt's column must be named \"prompt\".",
                format_count(bare));
  }
  if (dataset.skipped.empty()) return;
  log_warning("skipped {} bad rows:", format_count(std::ssize(dataset.skipped)));
  for (size_t i = 0; i < dataset.skipped.size() && i < kMostBadRowsShown; ++i) log_info("  {}", dataset.skipped[i]);
}

}  // namespace

Dataset load_dataset(const World& world, const ModelSource& model, const DatasetSettings& settings, Part part) {
  const std::filesystem::path& file = part == Part::kTraining ? settings.train_file : settings.eval_file;
  std::string mine;
  world.together([&] {
    if (const auto longest = model.config.longest_text; longest && settings.limits.row > *longest) {
      throw InputError("{} uses dynamic rope scaling, which is supported up to {} tokens. Lower max_length to that.",
                       model.name, *longest);
    }
    mine = read_pairs(file, *model.encoder, settings, world.rank(), world.size()).serialize();
  });
  Dataset dataset{.origin = file.string()};
  for (int rank = 0; rank < world.size(); ++rank) {
    dataset.append_serialized(world.all().broadcast_text(rank == world.rank() ? mine : "", rank));
  }
  world.together([&] {
    if (!dataset.rows.empty()) return;
    if (!dataset.skipped.empty()) throw InputError("{} No row of the file can be used.", dataset.skipped.front());
    throw InputError("{}: has no rows. Each line needs \"chosen\" and \"rejected\".", file.string());
  });
  announce(dataset, file, settings.limits, part == Part::kTraining ? "data" : "held out");
  return dataset;
}

}  // namespace preftune
