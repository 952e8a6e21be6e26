#include "train/load_dataset.h"

#include <array>
#include <optional>

#include "base/error.h"
#include "base/words.h"
#include "data/row_files.h"
#include "data/row_shapes.h"

namespace preftune {
namespace {

constexpr size_t kMostBadRowsShown = 10;
constexpr size_t kMostLinesShown = 5;

struct Warning {
  Remark remark;
  std::string_view what;  // Follows "3 rows have".
  std::string_view outcome;
};

constexpr auto kWarnings = std::to_array<Warning>({
    {Remark::kNoPrompt, "no prompt, or one of a single token", "A prompt's column must be named \"prompt\"."},
    {Remark::kIdentical, "identical answers", "Such rows are kept."},
    {Remark::kIdenticalOnceCut, "answers that are identical after cutting", "Such rows are kept. Raise max_length."},
    {Remark::kTiedPair, "a tie between the two answers", "Such rows are kept."},
    {Remark::kTiedReplies, "a tie between replies", "Only the first of tied replies is kept."},
    {Remark::kSpareReplies, "more replies than max_replies", "The best are kept."},
    {Remark::kSingleReply, "only one reply to rank, or none", "Such rows are dropped."},
    {Remark::kNothingScored, "no token of the assistant's within max_length", "Such rows are dropped."},
});

// Empty if no row has the remark.
std::string describe(const Warning& warning, const Dataset& dataset) {
  const std::vector<int64_t> lines = dataset.lines_with(warning.remark);
  if (lines.empty()) return "";
  std::string first = lines.size() == 1 ? "line " : "lines ";
  for (size_t i = 0; i < lines.size() && i < kMostLinesShown; ++i)
    first += fmt::format("{}{}", i > 0 ? ", " : "", lines[i]);
  return fmt::format("{} {} {} ({}{}). {}", counted(lines.size(), "row"), lines.size() == 1 ? "has" : "have",
                     warning.what, first, lines.size() > kMostLinesShown ? ", ..." : "", warning.outcome);
}

void announce(const Dataset& dataset, const DatasetSettings& settings, std::string_view title) {
  log_info("{:<10} {}: {}, {}", title, dataset.origin, counted(dataset.rows.size(), "row"),
           counted(dataset.tokens(), "token"));
  const size_t prompts = dataset.lines_with(Remark::kPromptCut).size();
  const size_t answers = dataset.lines_with(Remark::kAnswerCut).size();
  if (settings.shape == RowShape::kPrompt && prompts > 0) {
    log_info("           cut to max_prompt_length {}: {}", settings.limits.prompt, counted(prompts, "prompt"));
  } else if (prompts > 0 || answers > 0) {
    log_info("           cut to max_length {}: the prompt of {}, an answer of {}", settings.limits.row,
             counted(prompts, "row"), counted(answers, "row"));
  }
  for (const Warning& warning : kWarnings) {
    if (const std::string text = describe(warning, dataset); !text.empty()) log_warning("{}", text);
  }
  if (dataset.skipped.empty()) return;
  log_warning("skipped {}:", counted(dataset.skipped.size(), "bad row"));
  for (size_t i = 0; i < dataset.skipped.size() && i < kMostBadRowsShown; ++i) log_info("  {}", dataset.skipped[i]);
}

[[noreturn]] void refuse_as_empty(const Dataset& dataset, RowShape shape) {
  if (!dataset.skipped.empty()) throw InputError("{} No row of the file can be used.", dataset.skipped.front());
  std::string reasons;
  for (const Warning& warning : kWarnings) {
    if (const std::string text = describe(warning, dataset); !text.empty()) reasons += " " + text;
  }
  if (!reasons.empty()) throw InputError("{}: no rows are left.{}", dataset.origin, reasons);
  throw InputError("{}: has no rows. Each line needs {}.", dataset.origin, columns_for(shape));
}

}  // namespace

Dataset load_dataset(const World& world, const ModelSource& model, const DatasetSettings& settings, Part part) {
  std::optional<RowFiles> files;
  std::string mine;
  world.together([&] {
    const bool prompts = settings.shape == RowShape::kPrompt;
    model.check_length(prompts ? settings.limits.prompt : settings.limits.row,
                       prompts ? "max_prompt_length" : "max_length");
    mine = files.emplace(settings, part).read(*model.encoder, world.rank(), world.size()).serialize();
  });
  Dataset dataset;
  for (int rank = 0; rank < world.size(); ++rank) {
    dataset.append_serialized(world.all().broadcast_text(rank == world.rank() ? mine : "", rank));
  }
  world.together([&] {
    files->finish(dataset);
    if (dataset.rows.empty()) refuse_as_empty(dataset, settings.shape);
  });
  announce(dataset, settings, part == Part::kTraining ? "data" : "held out");
  return dataset;
}

}  // namespace preftune
