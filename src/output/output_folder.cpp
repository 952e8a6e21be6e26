#include "output/output_folder.h"

#include <algorithm>
#include <array>

#include "base/ascii.h"
#include "base/error.h"
#include "base/files.h"
#include "base/log.h"
#include "base/paths.h"
#include "checkpoint/damage.h"
#include "hf/model_weights.h"
#include "io/digest.h"
#include "output/replaced_run.h"
#include "output/train_state.h"

namespace preftune::output {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kRemovedPrefix = ".removed-";

// What a job that was killed has left half written or half removed.
bool is_temporary_file(const fs::path& name) {
  const std::string text = name;
  if (text.starts_with(".removed-checkpoint-")) return true;
  if (name.extension() != ".partial" && name.extension() != ".replaced") return false;
  if (text.starts_with(".checkpoint-") || text.starts_with(".reference-scores.")) return true;
  if (text == ".model.partial" || text == std::string(checkpoint::kTraceFile) + ".partial") return true;
  // write_file() puts the process's id between the name and the ending.
  const std::string process = name.stem().extension();
  return !process.empty() && is_digits(process.substr(1)) &&
         std::ranges::count(std::array{checkpoint::kRecipeFile, checkpoint::kMetricsFile, checkpoint::kSamplesFile,
                                       checkpoint::kTimersFile, hf::kModelRecordFile, hf::kModelCardFile},
                            name.stem().stem().string()) > 0;
}

std::vector<fs::path> temporary_files_in(const fs::path& folder) {
  std::vector<fs::path> temporaries;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (is_temporary_file(entry.path().filename())) temporaries.push_back(entry.path());
  }
  return temporaries;
}

void remove_temporary_files(const fs::path& folder) {
  for (const fs::path& path : temporary_files_in(folder)) {
    const std::string name = path.filename();
    if (name.starts_with(kRemovedPrefix)) {
      checkpoint::remove_checkpoint(path, folder / name.substr(kRemovedPrefix.size()));
    } else if (name.starts_with(".checkpoint-")) {
      checkpoint::remove_checkpoint(path, folder / name.substr(1, name.find('.', 1) - 1));
    } else {
      io::remove_path(path);
    }
  }
}

int64_t bytes_in(const fs::path& folder) {
  int64_t bytes = 0;
  std::error_code not_a_folder;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder, not_a_folder)) {
    if (entry.is_regular_file()) bytes += static_cast<int64_t>(entry.file_size());
  }
  return bytes;
}

bool same_folder(const fs::path& a, const fs::path& b) {
  std::error_code absent;
  return fs::equivalent(a, b, absent);
}

void check_is_folder(const fs::path& folder) {
  fs::path nearest = fs::absolute(folder);
  while (!is_here(nearest)) nearest = nearest.parent_path();
  if (fs::is_directory(nearest)) return;
  throw InputError("output_dir {}: {} is not a folder. Choose another.", folder.string(), nearest.string());
}

std::string own_recipe_in(const fs::path& folder) {
  return checkpoint::reads_as_ours(folder / checkpoint::kRecipeFile) ? read_file(folder / checkpoint::kRecipeFile) : "";
}

}  // namespace

OutputFolder::OutputFolder(const parallel::World& world, const job::TrainSettings& settings,
                           const std::vector<fs::path>& inputs)
    : world_(world), settings_(settings), folder_(settings.run.output_dir) {
  const parallel::World::Phase phase(world, "opening output_dir", "loading");
  const bool overwrites = settings.run.overwrite_output_dir;
  const std::string& asked = settings.run.resume_from_checkpoint;
  world.on_first_rank([&] {
    check_is_folder(folder_);
    checkpoint::check_is_outside_checkpoints(folder_, "output_dir");
    check_spares(inputs);
    lock_.emplace(folder_);
    checkpoint::restore_replaced_checkpoints(folder_);
    settle_replaced_runs(folder_);
    const bool names_checkpoint = !asked.empty() && !is_auto();
    if (!overwrites || names_checkpoint) restore_replaced_run(folder_);
  });
  if (is_auto()) {
    find_newest_whole_checkpoint();
  } else if (!asked.empty()) {
    world.run_and_agree(
        [&] { resumed_.emplace(asked, world.rank(), world.size()).verify(world.rank(), world.size()); });
  }
  const bool is_own = world.is_first() && resumed_ &&
                      (same_folder(resumed_->folder() / "..", folder_) ||
                       same_folder(resumed_->folder(), checkpoint(resumed_->state().step)));
  continues_own_run_ = world.all().max(is_own ? 1 : 0) > 0;
  std::string finished;
  world.on_first_rank([&] {
    finished = find_finished_run();
    if (finished.empty()) check_may_replace();
    if (continues_own_run_) earlier_recipe_ = own_recipe_in(folder_);
  });
  finished_ = hf::ModelRecord::parse(world.all().broadcast_text(finished));
  earlier_recipe_ = world.all().broadcast_text(earlier_recipe_);
}

void OutputFolder::check_spares(const std::vector<fs::path>& inputs) const {
  for (const fs::path& input : inputs) {
    if (const std::optional<fs::path> path = checkpoint::endangered_by(input, folder_)) {
      throw InputError("output_dir {} would replace {}, which this job reads. Choose another folder, or move that.",
                       folder_.string(), path->string());
    }
  }
}

// The damage, if there is any. A checkpoint that only cannot be read may be the best there is, so that ends the job.
std::string OutputFolder::try_to_resume(const std::string& folder) {
  std::string damage;
  world_.run_and_agree([&] {
    try {
      resumed_.emplace(folder, world_.rank(), world_.size()).verify(world_.rank(), world_.size());
    } catch (const checkpoint::Damage& failure) {
      damage = failure.what();
    }
  });
  damage = std::ranges::max(world_.all().all_gather_text(damage));
  if (!damage.empty()) resumed_.reset();
  return damage;
}

void OutputFolder::find_newest_whole_checkpoint() {
  std::vector<fs::path> candidates;
  world_.on_first_rank([&] {
    candidates = checkpoints_to_resume(folder_);
    for (const fs::path& folder : checkpoint::list_checkpoints(folder_)) {
      if (std::ranges::count(candidates, folder) > 0) continue;
      log_info(
          "{} is another run's or another trainer's, or holds another step than its name says, so it is not resumed",
          folder.string());
    }
  });
  for (size_t i = 0; !resumed_; ++i) {
    const std::string folder = world_.all().broadcast_text(i < candidates.size() ? candidates[i].string() : "");
    if (folder.empty() && i > 0) log_warning("no checkpoint in {} is intact, so none is resumed.", folder_.string());
    if (folder.empty()) return;
    if (const std::string damage = try_to_resume(folder); !damage.empty())
      log_warning("skipping {}: {}", folder, damage);
  }
}

// The text of its record, or nothing.
std::string OutputFolder::find_finished_run() const {
  const std::optional<hf::ModelRecord> record = hf::ModelRecord::in(folder_);
  if (!record || !record->ends_run || !record->is_whole_in(folder_)) return "";
  if (holds_model_of_another_run(folder_)) return "";
  if (!continues_own_run_) return is_auto() && !settings_.run.overwrite_output_dir ? record->text() : "";
  // A later checkpoint is of a run that has been lengthened since.
  const checkpoint::CheckpointState& state = resumed_->state();
  if (is_auto()) return state.step <= record->step ? record->text() : "";
  // One that is named asks to go back, unless the model was made from it.
  const bool is_same_training = hf::RunIdentity::of_notes(state.notes).changes_to(record->identity).empty();
  return state.step == record->step && is_same_training ? record->text() : "";
}

void OutputFolder::check_may_replace() const {
  if (settings_.run.overwrite_output_dir || continues_own_run_) return;
  const std::optional<hf::ModelRecord> record = hf::ModelRecord::in(folder_);
  const bool has_model = hf::holds_model_weights(folder_);
  const bool has_ended = record && record->ends_run && record->files.empty();
  // Where `auto` has found no checkpoint whole, it starts afresh and deletes none.
  const bool has_checkpoints = !is_auto() && !checkpoint::list_checkpoints(folder_).empty();
  if (!has_model && !has_ended && !has_checkpoints) return;
  const bool could_resume =
      settings_.run.resume_from_checkpoint.empty() && !checkpoint::list_our_checkpoints(folder_).empty();
  if (has_model && holds_model_of_another_run(folder_)) {
    throw InputError(
        "output_dir {} holds another run's model, not that of the run which its recipe.yaml describes. Move that model "
        "out, or choose another folder.{}",
        folder_.string(),
        could_resume ? " To go on with the folder's own run, set resume_from_checkpoint to auto, which keeps that "
                       "model in earlier-model/."
                     : "");
  }
  throw InputError(
      "output_dir {} already holds {}. Choose another folder, or set {}overwrite_output_dir to replace it.",
      folder_.string(),
      has_model         ? "a model"
      : has_checkpoints ? "a run's checkpoints"
                        : "a finished run",
      could_resume ? "resume_from_checkpoint to auto to go on with that run, or " : "");
}

// If `auto` resumes none of the folder's checkpoints, they are damaged. They are kept, since they may yet be repaired.
bool OutputFolder::replaces_run() const {
  if (!settings_.run.overwrite_output_dir || continues_own_run_ || !holds_saved_run(folder_)) return false;
  return !is_auto() || checkpoint::list_our_checkpoints(folder_).empty();
}

bool OutputFolder::is_own(const fs::path& checkpoint) const {
  return continues_own_run_ &&
         std::stoll(checkpoint.filename().string().substr(checkpoint::kCheckpointPrefix.size())) <=
             resumed_->state().step;
}

int64_t OutputFolder::own_checkpoints() const {
  return std::ranges::count_if(checkpoint::list_our_checkpoints(folder_),
                               [&](const fs::path& path) { return is_own(path); });
}

std::optional<int64_t> OutputFolder::free_bytes() const {
  std::error_code failure;
  const fs::space_info space = fs::space(folder_, failure);
  if (failure || space.capacity == 0) return std::nullopt;
  auto bytes = static_cast<int64_t>(std::min<uintmax_t>(space.available, uintmax_t{1} << 62));
  for (const fs::path& path : temporary_files_in(folder_)) bytes += bytes_in(path);
  return bytes;
}

int64_t OutputFolder::replaced_bytes() const {
  return bytes_of_replaced_runs(folder_) + (replaces_run() ? bytes_of_saved_run(folder_) : 0);
}

// A later `auto` must not take a checkpoint or a model for this run's if it is damaged, or lies beyond the step that is
// resumed. None is deleted.
std::vector<fs::path> OutputFolder::checkpoints_in_the_way() const {
  std::vector<fs::path> folders = checkpoint::list_our_checkpoints(folder_);
  std::erase_if(folders, [&](const fs::path& folder) {
    return is_own(folder) || (resumed_ && same_folder(folder, resumed_->folder()));
  });
  return folders;
}

bool OutputFolder::is_model_in_the_way() const {
  const std::optional<hf::ModelRecord> record = hf::ModelRecord::in(folder_);
  if (holds_model_of_another_run(folder_)) return true;
  return record && !(continues_own_run_ && record->ends_run && record->step <= resumed_->state().step);
}

// Whether the logs and the recipe tell of work that this job neither goes on with nor was told to replace.
bool OutputFolder::keeps_earlier_logs() const {
  if (!continues_own_run_) return !settings_.run.overwrite_output_dir || !checkpoints_in_the_way().empty();
  const std::optional<RunName> run = RunName::in(folder_);
  if (run && !run->owns(resumed_->folder())) return true;
  const std::optional<hf::ModelRecord> record = hf::ModelRecord::in(folder_);
  if (record && record->ends_run && !holds_model_of_another_run(folder_) && is_model_in_the_way()) return true;
  return std::ranges::any_of(checkpoints_in_the_way(),
                             [&](const fs::path& folder) { return !run || run->owns(folder); });
}

void OutputFolder::clear_reports() const {
  const bool is_ours = checkpoint::is_our_folder(folder_);
  const fs::path metrics = folder_ / checkpoint::kMetricsFile;
  const bool keeps_logs = is_plain_file(metrics) && !fs::is_empty(metrics) && keeps_earlier_logs();
  const bool writes_samples = settings_.job.online || settings_.evaluates();
  for (const auto& [name, is_written] : {std::pair{checkpoint::kRecipeFile, true},
                                         {checkpoint::kMetricsFile, true},
                                         {checkpoint::kSamplesFile, writes_samples},
                                         {checkpoint::kTimersFile, true},
                                         {checkpoint::kTraceFile, settings_.run.profiled_steps > 0}}) {
    const fs::path path = folder_ / name;
    if (!is_in_its_folder(path)) continue;
    const bool reads_as_ours = checkpoint::reads_as_ours(path);
    const bool is_kept = reads_as_ours && keeps_logs && path.extension() != ".json";
    // An edited recipe stays until the new one replaces it, so that a kill cannot lose the list of the run's jobs.
    const bool is_edited_recipe = !reads_as_ours && path.filename() == checkpoint::kRecipeFile && RunName::in(folder_);
    // A user's file that reads as ours must go even if it is not in the way, since a later job would take it for ours.
    if ((is_kept || is_edited_recipe) && continues_own_run_) {
      io::copy_aside(path);
    } else if (reads_as_ours ? !is_ours || is_kept : is_written) {
      io::set_aside(path);
    }
  }
  // If this job is killed, the timers of an earlier one must not pass for its own.
  io::remove_path(folder_ / checkpoint::kTimersFile);
}

void OutputFolder::open(const TrainState& state, const std::string& recipe) {
  job_id_ = state.run_id;
  world_.on_first_rank([&] {
    check_is_held();
    run_ = continues_own_run_ ? RunName::up_to(TrainState::of(*resumed_), folder_) : RunName{.started = state.started};
    run_.jobs.push_back({.id = job_id_});
    recipe_ = checkpoint::recipe_file_text(run_.comment() + recipe);
    if (holds_model_of_another_run(folder_)) log_info("the model in {} is another run's", folder_.string());
    remove_temporary_files(folder_);
    if (replaces_run()) step_aside(folder_);
    clear_reports();
    for (const fs::path& folder : checkpoints_in_the_way()) io::set_aside(folder);
    if (is_model_in_the_way()) hf::retire_model(folder_);
    is_replacing_ = holds_replaced_run(folder_);
    if (earlier_recipe_.empty()) write_file(folder_ / checkpoint::kRecipeFile, recipe_);
  });
  is_replacing_ = world_.all().max(is_replacing_ ? 1 : 0) > 0;
  world_.run_and_agree([&] {
    if (fs::exists(folder_ / checkpoint::kRecipeFile)) return;
    throw InputError("output_dir {} is not shared by all nodes. Choose a folder on a shared file system.",
                     folder_.string());
  });
}

std::string OutputFolder::run_id() const {
  const std::string folder = checkpoint::real_path(folder_);
  return io::sha256(fmt::format("{} {} {}", run_.started, run_.jobs.front().id, folder)).substr(0, 16);
}

void OutputFolder::prepare_to_publish() const {
  check_is_held();
  for (const char* log : {checkpoint::kMetricsFile, checkpoint::kSamplesFile}) {
    if (owns_log(log)) sync_to_disk(folder_ / log);
  }
  if (const std::optional<RunName> listed = RunName::in(folder_); listed && listed->jobs.back().id == job_id_) return;
  // The user may have edited or replaced the recipe since the job began.
  const fs::path recipe = folder_ / checkpoint::kRecipeFile;
  if (is_plain_file(recipe) && read_file(recipe) != earlier_recipe_) io::copy_aside(recipe);
  write_file(recipe, recipe_);
}

void OutputFolder::prepare_to_save(int64_t step) const {
  prepare_to_publish();
  const fs::path place = checkpoint(step);
  if (is_in_its_folder(place) && std::ranges::count(run_.checkpoints_in(folder_), place) == 0) io::set_aside(place);
}

void OutputFolder::prune(std::optional<int64_t> kept_step, const checkpoint::OnProgress& on_progress) const {
  check_is_held();
  std::vector<fs::path> older = run_.checkpoints_in(folder_);
  if (older.empty()) return;
  older.erase(older.begin());
  int64_t room = settings_.run.save_total_limit.value() - 1;
  if (kept_step) room -= static_cast<int64_t>(std::erase(older, checkpoint(*kept_step)));
  for (const fs::path& folder : older) {
    if (room-- > 0) continue;
    // Under another name, what a crash leaves of it is not taken for a checkpoint.
    const fs::path marked = folder_ / fmt::format("{}{}", kRemovedPrefix, folder.filename().string());
    io::move_path(folder, marked);
    checkpoint::remove_checkpoint(marked, folder, on_progress);
  }
}

void OutputFolder::remove_replaced_run(const checkpoint::OnProgress& on_progress) const {
  check_is_held();
  remove_replaced_runs(folder_, on_progress);
}

bool OutputFolder::abandon() const {
  if (!is_replacing_) return false;
  check_is_held();
  restore_replaced_run(folder_);
  if (holds_replaced_run(folder_))
    log_info("the run that this one was to replace is still in {}/{}*", folder_.string(),
             checkpoint::kReplacedRunPrefix);
  return true;
}

void OutputFolder::tidy() const {
  check_is_held();
  remove_temporary_files(folder_);
  if (checkpoint::is_our_checkpoint(reference_scores()))
    checkpoint::remove_checkpoint(reference_scores(), reference_scores());
  conclude_replacement(folder_);
}

fs::path OutputFolder::checkpoint(int64_t step) const {
  return folder_ / fmt::format("{}{}", checkpoint::kCheckpointPrefix, step);
}

}  // namespace preftune::output
