#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "app/commands.h"
#include "app/read_settings.h"
#include "base/log.h"
#include "base/output.h"
#include "data/files/record_files.h"
#include "data/row_collector.h"
#include "rl/reward_model.h"
#include "session/session.h"

namespace preftune::app {
namespace {

// Enough lines that the ranks' shares of them take about equally long.
constexpr int64_t kLinesForEachRank = 256;
constexpr int64_t kProgressSteps = 1'000'000;

// Holds a block of lines at a time, so a file may be of any size. Every rank reads all of it.
class Scorer {
 public:
  Scorer(const parallel::World& world, rl::RewardModel& model, data::RecordFiles& files, bool skip_bad_rows)
      : world_(world),
        model_(model),
        files_(files),
        skip_bad_rows_(skip_bad_rows),
        progress_("scoring", kProgressSteps) {}

  // That record, and all that follow it.
  void score(std::optional<data::Record> next) {
    while (next) {
      std::vector<data::Record> block;
      world_.run_and_agree([&] {
        for (; next && std::ssize(block) < kLinesForEachRank * world_.size(); next = files_.next()) {
          block.push_back(std::move(*next));
        }
      });
      score_block(block);
    }
  }

  void report() const {
    if (cut_ > 0) log_warning("rows that were truncated to max_length: {}. Their lines say so.", format_count(cut_));
    if (skipped_ > 0) log_warning("bad rows: {}. Their lines have \"error\" and no reward.", format_count(skipped_));
  }

 private:
  void score_block(std::vector<data::Record>& block) {
    std::vector<std::string> texts;
    texts.reserve(block.size());
    for (data::Record& record : block) texts.push_back(std::move(record.json));
    std::vector<rl::RecordRewards> results = model_.score_records(texts);
    world_.on_first_rank([&] {
      for (size_t i = 0; i < results.size(); ++i) {
        if (!block[i].problem.empty()) results[i].fault = block[i].problem;
        print_result(fmt::format("{{\"line\": {}, {}}}", block[i].line, fields(results[i], block[i].line)));
      }
    });
    rows_ += std::ssize(block);
    progress_.update(std::llround(files_.progress() * kProgressSteps), format_count(rows_) + " rows");
  }

  std::string fields(const rl::RecordRewards& result, int64_t line) {
    if (!result.fault.empty()) {
      if (!skip_bad_rows_) data::refuse_bad_row(describe(data::BadRow{line, result.fault}, files_, files_.spans()));
      ++skipped_;
      return "\"error\": " +
             nlohmann::json(result.fault).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
    }
    if (!std::ranges::all_of(result.rewards, [](float reward) { return std::isfinite(reward); })) {
      throw Error("{}: the reward is not finite. Try a wider precision.", files_.place(line, files_.spans()));
    }
    cut_ += result.cut ? 1 : 0;
    const std::string rewards = result.listed ? fmt::format("\"rewards\": [{}]", fmt::join(result.rewards, ", "))
                                              : fmt::format("\"reward\": {}", result.rewards.front());
    return rewards + (result.cut ? ", \"cut\": true" : "");
  }

  const parallel::World& world_;
  rl::RewardModel& model_;
  data::RecordFiles& files_;
  bool skip_bad_rows_;
  Progress progress_;
  int64_t rows_ = 0;
  int64_t cut_ = 0;
  int64_t skipped_ = 0;
};

}  // namespace

void run_score(const parallel::World& world, const cli::Options& options) {
  job::JobSettings settings;
  std::optional<data::RecordFiles> files;
  std::optional<data::Record> first;
  world.run_and_agree([&] {
    settings = score_settings(options);
    // A bad file is refused before the model is loaded.
    first = files.emplace(settings.data, data::Part::kTraining).next();
    if (!first) throw InputError("{}: has no rows to score.", files->origin());
  });
  session::Session session(world, settings.runtime, settings.model);
  const load::ModelSource& source = session.models().policy;
  world.run_and_agree([&] { settings.data.limits = source.within_positions(settings.data.limits); });
  const int64_t longest = settings.data.limits.row;
  session.start(settings, {kLinesForEachRank * world.size(), 1, longest, longest, static_cast<double>(longest)});
  rl::RewardModel model(session.runtime(), source,
                        {settings.data.limits, settings.rows_per_micro_batch, settings.data.training.front().mapping});
  session.runtime().announce();

  Scorer scorer(world, model, *files, settings.data.skip_bad_rows);
  scorer.score(std::move(first));
  scorer.report();
}

}  // namespace preftune::app
