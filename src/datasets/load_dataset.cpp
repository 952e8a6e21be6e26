#include "datasets/load_dataset.h"

#include <fmt/ranges.h>

#include <optional>

#include "base/error.h"
#include "base/words.h"
#include "data/row_collector.h"
#include "data/row_shapes.h"
#include "data/store/token_cache.h"
#include "datasets/shared_store.h"
#include "datasets/tokenising.h"
#include "io/digest.h"
#include "text/template_clock.h"

namespace preftune::datasets {
namespace {

constexpr size_t kMostBadRowsShown = 10;

// What a template can learn of the clock. Most that look at it ask only for the date.
std::string times_shown_by(const text::ChatTemplate* chat_template) {
  if (chat_template == nullptr) return "";
  const std::string source = chat_template->all_sources();
  if (source.find("strftime_now") == std::string::npos) return "";
  const std::time_t time = text::template_time();
  constexpr std::string_view kDateDirectives = "aAbBCdDeFhjmuwyY";
  for (size_t at = source.find("strftime_now("); at != std::string::npos; at = source.find("strftime_now(", at + 1)) {
    const size_t open = source.find('(', at) + 1;
    const std::string argument = source.substr(open, source.find(')', open) - open);
    bool is_date = argument.starts_with('"') || argument.starts_with('\'');
    for (size_t i = 0; i < argument.size(); ++i) {
      if (argument[i] == '%' && kDateDirectives.find(argument[i + 1]) == std::string::npos) is_date = false;
    }
    if (!is_date) return std::to_string(time);
  }
  std::tm date{};
  localtime_r(&time, &date);
  return fmt::format("{} {}", date.tm_year, date.tm_yday);
}

std::vector<std::string> warnings_of(const data::StoreSummary& summary) {
  std::vector<std::string> warnings;
  for (const auto& [remark, lines] : summary.remarks) {
    const data::Warning warning = data::warning_for(remark);
    if (warning.what.empty()) continue;
    const bool is_one = lines.count == 1;
    warnings.push_back(fmt::format("{} {} {} ({} {}{}). {}", counted(lines.count, "row"), is_one ? "has" : "have",
                                   warning.what, is_one ? "line" : "lines", fmt::join(lines.first, ", "),
                                   lines.count > std::ssize(lines.first) ? ", ..." : "", warning.outcome));
  }
  return warnings;
}

void announce_cuts(const data::StoreSummary& summary, const data::DatasetSettings& settings) {
  const auto count = [&](data::Remark cut) {
    return summary.remarks.contains(cut) ? summary.remarks.at(cut).count : 0;
  };
  const int64_t prompts = count(data::Remark::kPromptCut);
  const int64_t answers = count(data::Remark::kAnswerCut);
  if (settings.shape == data::RowShape::kPrompt && prompts > 0) {
    log_info("           truncated to max_prompt_length {}: {}", settings.limits.prompt, counted(prompts, "prompt"));
  } else if (prompts > 0 || answers > 0) {
    log_info("           truncated to max_length {}: the prompt of {}, a completion of {}", settings.limits.row,
             counted(prompts, "row"), counted(answers, "row"));
  }
}

void announce(const data::StoredRows& rows, const data::DatasetSettings& settings, std::string_view title,
              bool was_cached) {
  const data::StoreSummary& summary = rows.summary();
  log_info("{:<10} {}: {}, {}{}", title, rows.origin, counted(summary.rows, "row"), counted(summary.tokens, "token"),
           was_cached ? " (from the cache)" : "");
  for (const auto& [form, count] : summary.forms) {
    log_info("           read as {}{}", form, summary.forms.size() > 1 ? ": " + format_count(count) : "");
  }
  announce_cuts(summary, settings);
  for (const std::string& warning : warnings_of(summary)) log_warning("{}", warning);
}

void list_bad_rows(const data::StoredRows& rows, bool are_skipped, size_t most) {
  if (rows.skipped.empty()) return;
  log_warning("{} {}:", are_skipped ? "skipped" : "found", counted(rows.skipped.size(), "bad row"));
  for (size_t i = 0; i < rows.skipped.size() && i < most; ++i) log_info("  {}", rows.skipped[i]);
}

[[noreturn]] void refuse_as_empty(const data::StoredRows& rows, data::RowShape shape) {
  if (!rows.skipped.empty()) throw InputError("{} No row of the file can be used.", rows.skipped.front());
  if (const std::vector<std::string> reasons = warnings_of(rows.summary()); !reasons.empty())
    throw InputError("{}: no rows are left. {}", rows.origin, fmt::join(reasons, " "));
  throw InputError("{}: has no rows. Each line needs {}.", rows.origin, data::columns_for(shape));
}

}  // namespace

data::StoredRows load_dataset(const parallel::World& world, const load::ModelSource& model,
                              const data::DatasetSettings& settings, data::Part part, BadRows bad_rows) {
  const bool lists_all = bad_rows == BadRows::kListAll;
  data::DatasetSettings lenient = settings;
  lenient.skip_bad_rows |= lists_all;
  lenient.positions = model.config.positions.value_or(data::kNoLimit);
  const parallel::World::Phase phase(world, "reading the rows");
  const bool prompts = settings.shape == data::RowShape::kPrompt;
  const std::string_view key = prompts ? "max_prompt_length" : "max_length";
  std::optional<data::KeyedFiles> files;
  data::StoredRows rows;
  world.on_first_rank([&] {
    const int64_t limit = prompts ? settings.limits.prompt : settings.limits.row;
    if (limit < data::kNoLimit) model.check_length(limit, key);
    files.emplace(lenient, part, model.encoder_identity + times_shown_by(model.encoder->chat_template()));
    rows.origin = files->records().origin();
    rows.key = files->key();
  });
  rows.origin = world.all().broadcast_text(rows.origin);
  rows.key = world.all().broadcast_text(rows.key);
  bool was_cached = true;
  rows.store = shared_store(world, settings.cache_folder, rows.key, [&](data::StoreWriter* writer) {
    was_cached = false;
    return tokenise(world, *model.encoder, lenient, part, files ? &*files : nullptr, writer);
  });
  world.on_first_rank([&] {
    rows.place = [paths = files->records().files(), spans = rows.summary().spans](int64_t line) {
      return data::place_of_line(line, paths, spans);
    };
    for (const data::BadRow& row : rows.summary().skipped)
      rows.skipped.push_back(describe(row, files->records(), rows.summary().spans));
    if (lists_all && rows.size() == 0 && rows.skipped.size() > 1) list_bad_rows(rows, false, rows.skipped.size());
    if (!lenient.skip_bad_rows && !rows.skipped.empty()) data::refuse_bad_row(rows.skipped.front());
    if (rows.size() == 0) refuse_as_empty(rows, settings.shape);
    model.check_length(rows.summary().longest_text, key);
  });
  announce(rows, settings, part == data::Part::kTraining ? "data" : "eval set", was_cached);
  list_bad_rows(rows, settings.skip_bad_rows, lists_all ? rows.skipped.size() : kMostBadRowsShown);
  return rows;
}

void add_mismatched_rows(const parallel::World& world, data::StoredRows& rows, const data::DatasetSettings& settings,
                         int64_t chunk, bool in_file_order) {
  world.run_and_agree([&] {
    if (rows.size() > 1) return;
    throw InputError("{}: has one row, but KTO's KL term gives each prompt another row's completion. Add rows.",
                     rows.origin);
  });
  data::StoredRows& mismatched = *(rows.mismatched = std::make_unique<data::StoredRows>());
  mismatched.place = [place = rows.place](int64_t line) { return place(line) + ", with another row's completion"; };
  mismatched.key = io::sha256(fmt::format("{} mismatched in chunks of {}, {}", rows.key, chunk, in_file_order));
  mismatched.store = shared_store(world, settings.cache_folder, mismatched.key, [&](data::StoreWriter* writer) {
    std::string failure;
    world.on_first_rank([&] {
      failure = failure_to_write(
          [&] { data::write_mismatched(*rows.store, {chunk, in_file_order}, settings.limits, *writer); });
    });
    return failure;
  });
}

}  // namespace preftune::datasets
