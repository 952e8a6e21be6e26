#include "output/replaced_run.h"

#include <algorithm>
#include <array>
#include <vector>

#include "base/log.h"
#include "base/paths.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/run_files.h"
#include "hf/model_record.h"
#include "hf/model_weights.h"
#include "io/file.h"
#include "output/run_name.h"

namespace preftune::output {
namespace {

namespace fs = std::filesystem;

constexpr const char* kMovingRun = ".replaced-run-moving";
constexpr const char* kRunMarkedForDeletion = ".replaced-run-removed";
constexpr std::array kRunReports{checkpoint::kMetricsFile, checkpoint::kSamplesFile, checkpoint::kTimersFile,
                                 checkpoint::kTraceFile, checkpoint::kRecipeFile};

fs::path replaced_run(const fs::path& output_dir, int number) {
  return output_dir / fmt::format("{}{}", checkpoint::kReplacedRunPrefix, number);
}

// They are numbered from 1. There are several if a run is replaced whose only checkpoints may have diverged.
int count_replaced_runs(const fs::path& output_dir) {
  int count = 0;
  while (is_here(replaced_run(output_dir, count + 1))) ++count;
  return count;
}

// A model that a merge or another run wrote, or whose weights the user has changed, is not the run's.
bool holds_model_of_run(const fs::path& output_dir) {
  const std::optional<hf::ModelRecord> record = hf::ModelRecord::in(output_dir);
  const std::optional<RunName> run = RunName::in(output_dir);
  return record && run && run->owns(*record) && record->has_weights_in(output_dir);
}

std::vector<fs::path> checkpoints_of_run(const fs::path& output_dir) {
  const std::optional<RunName> run = RunName::in(output_dir);
  return run ? run->checkpoints_in(output_dir) : std::vector<fs::path>{};
}

std::vector<std::string> names_of_run(const fs::path& output_dir) {
  std::vector<std::string> names;
  if (holds_model_of_run(output_dir)) names = hf::find_model_files(output_dir).ours;
  for (const fs::path& checkpoint : checkpoints_of_run(output_dir)) names.push_back(checkpoint.filename());
  for (const char* name : kRunReports) {
    if (checkpoint::reads_as_ours(output_dir / name)) names.emplace_back(name);
  }
  return names;
}

int64_t bytes_under(const fs::path& path) {
  if (fs::is_symlink(path)) return 0;
  if (!is_folder(path)) return static_cast<int64_t>(fs::file_size(path));
  int64_t bytes = 0;
  for (const fs::directory_entry& entry : fs::directory_iterator(path)) bytes += bytes_under(entry.path());
  return bytes;
}

void move_back(const fs::path& from, const fs::path& to) {
  for (const fs::path& path : std::vector<fs::path>(fs::directory_iterator(from), {})) {
    const fs::path place = to / path.filename();
    if (path.filename() == "additional_chat_templates") {
      move_back(path, place);
      continue;
    }
    if (is_in_its_folder(place)) io::set_aside(place);
    io::move_path(path, place);
  }
  io::remove_path(from);
}

void remove_marked_run(const fs::path& output_dir, const std::function<void()>& on_progress) {
  const fs::path marked = output_dir / kRunMarkedForDeletion;
  for (const fs::path& checkpoint : checkpoint::list_checkpoints(marked))
    checkpoint::remove_checkpoint(checkpoint, io::unused_earlier_name(output_dir / checkpoint.filename()), on_progress);
  io::remove_path(marked);
}

}  // namespace

bool holds_saved_run(const fs::path& output_dir) {
  return !checkpoint::list_our_checkpoints(output_dir).empty() || hf::ModelRecord::in(output_dir);
}

bool holds_replaced_run(const fs::path& output_dir) { return count_replaced_runs(output_dir) > 0; }

int64_t bytes_of_replaced_runs(const fs::path& output_dir) {
  int64_t bytes = 0;
  for (int number = count_replaced_runs(output_dir); number > 0; --number)
    bytes += bytes_under(replaced_run(output_dir, number));
  return bytes;
}

int64_t bytes_of_saved_run(const fs::path& output_dir) {
  int64_t bytes = 0;
  for (const std::string& name : names_of_run(output_dir)) bytes += bytes_under(output_dir / name);
  return bytes;
}

void step_aside(const fs::path& output_dir) {
  const std::vector<fs::path> own = checkpoints_of_run(output_dir);
  for (const fs::path& checkpoint : checkpoint::list_our_checkpoints(output_dir)) {
    if (std::ranges::count(own, checkpoint) == 0) io::set_aside(checkpoint);
  }
  if (!holds_model_of_run(output_dir)) hf::retire_model(output_dir);
  if (!holds_saved_run(output_dir)) {
    for (const std::string& report : names_of_run(output_dir)) io::set_aside(output_dir / report);
    return;
  }
  const fs::path moving = output_dir / kMovingRun;
  for (const std::string& name : names_of_run(output_dir)) io::move_path(output_dir / name, moving / name);
  const fs::path place = replaced_run(output_dir, count_replaced_runs(output_dir) + 1);
  io::move_path(moving, place);
  log_info("replacing  the earlier run, which waits in {} until this one has saved", place.string());
}

void settle_replaced_runs(const fs::path& output_dir) {
  if (is_folder(output_dir / kMovingRun)) move_back(output_dir / kMovingRun, output_dir);
  remove_marked_run(output_dir, [] {});
}

void restore_replaced_run(const fs::path& output_dir) {
  const int count = count_replaced_runs(output_dir);
  if (count == 0 || holds_saved_run(output_dir)) return;
  for (const std::string_view name : kRunReports) {
    const fs::path path = output_dir / name;
    if (!checkpoint::reads_as_ours(path)) continue;
    if (name.ends_with(".jsonl") && !fs::is_empty(path)) {
      io::set_aside(path);
    } else {
      io::remove_path(path);
    }
  }
  io::move_path(replaced_run(output_dir, count), output_dir / kMovingRun);
  move_back(output_dir / kMovingRun, output_dir);
  log_info("the earlier run is back in {}, because the run that was to replace it has saved nothing",
           output_dir.string());
}

void remove_replaced_runs(const fs::path& output_dir, const std::function<void()>& on_progress) {
  for (int number = count_replaced_runs(output_dir); number > 0; --number) {
    io::move_path(replaced_run(output_dir, number), output_dir / kRunMarkedForDeletion);
    remove_marked_run(output_dir, on_progress);
  }
}

void conclude_replacement(const fs::path& output_dir) {
  const auto has_weights = [](const fs::path& run) {
    return hf::holds_model_weights(run) || !checkpoint::list_our_checkpoints(run).empty();
  };
  const std::optional<hf::ModelRecord> record = hf::ModelRecord::in(output_dir);
  const bool has_saved = (record && !record->files.empty()) || !checkpoint::list_our_checkpoints(output_dir).empty();
  for (int number = count_replaced_runs(output_dir); number > 0; --number) {
    const fs::path run = replaced_run(output_dir, number);
    if (has_saved || !has_weights(run)) {
      io::move_path(run, output_dir / kRunMarkedForDeletion);
      remove_marked_run(output_dir, [] {});
    } else {
      const fs::path kept = io::unused_earlier_name(output_dir / "run");
      io::move_path(run, kept);
      log_info("the earlier run is kept as {}, because this one has saved no weights", kept.string());
    }
  }
}

}  // namespace preftune::output
