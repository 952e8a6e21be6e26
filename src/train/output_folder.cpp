#include "train/output_folder.h"

#include <algorithm>
#include <array>
#include <sstream>

#include "base/error.h"
#include "base/files.h"
#include "base/log.h"
#include "base/paths.h"
#include "io/damage.h"
#include "io/model_weights.h"

namespace preftune {
namespace {

namespace fs = std::filesystem;

constexpr const char* kRecipeFile = "recipe.yaml";
constexpr const char* kRecipeHeading = "# Written by preftune: every setting of this run.\n";
constexpr std::string_view kCheckpointPrefix = "checkpoint-";
constexpr std::string_view kRemovedPrefix = ".removed-checkpoint";

void set_aside(const fs::path& path) {
  fs::path name = path.parent_path() / ("earlier-" + path.filename().string());
  while (fs::exists(name)) name = name.parent_path() / ("earlier-" + name.filename().string());
  publish(path, name);
  log_warning("{} is in this run's way, and is kept as {}.", path.string(), name.filename().string());
}

// Under another name, what a crash leaves of it is not taken for a checkpoint.
fs::path doom(const fs::path& checkpoint) {
  fs::path doomed = checkpoint.parent_path() / (".removed-" + checkpoint.filename().string());
  remove_path(doomed);
  publish(checkpoint, doomed);
  return doomed;
}

// What a job that was killed has left half written or half removed.
std::vector<fs::path> litter_in(const fs::path& folder) {
  std::vector<fs::path> litter;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    const auto begins = [&](const char* prefix) { return name.starts_with(prefix); };
    const bool is_ours = std::ranges::any_of(std::array{".checkpoint-", ".reference-scores.", ".model.", kRecipeFile,
                                                        kMetricsFile, kSamplesFile, kTimersFile, kTraceFile},
                                             begins);
    if (name.starts_with(kRemovedPrefix) || (is_ours && (name.ends_with(".partial") || name.ends_with(".replaced"))))
      litter.push_back(entry.path());
  }
  return litter;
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

// A run writes its recipe first and its weights last, so a model that is older than the recipe is an earlier run's.
bool model_follows_recipe(const fs::path& folder) {
  const fs::path recipe = folder / kRecipeFile;
  return fs::exists(recipe) &&
         std::ranges::any_of(fs::directory_iterator(folder), [&](const fs::directory_entry& file) {
           return file.path().extension() == ".safetensors" && file.last_write_time() > fs::last_write_time(recipe);
         });
}

// Without the lines that say how the run was started, or what it reports.
std::string what_is_trained(const std::string& recipe) {
  constexpr std::array kBesideThePoint{
      "resume_from_checkpoint", "overwrite_output_dir", "save_final_model", "report_to", "logging_dir", "profile",
      "profile_steps"};
  std::string kept;
  std::istringstream lines(recipe);
  for (std::string line; std::getline(lines, line);) {
    if (std::ranges::count(kBesideThePoint, line.substr(0, line.find(':'))) == 0) kept += line + "\n";
  }
  return kept;
}

}  // namespace

OutputFolder::OutputFolder(const World& world, const TrainSettings& settings)
    : world_(world), settings_(settings), folder_(settings.run.output_dir) {
  const World::Phase phase(world, "opening output_dir", "loading");
  world.on_first_rank([&] {
    check_is_folder(folder_);
    check_spares_inputs();
    lock_.emplace(folder_);
    restore_replaced_checkpoints(folder_);
  });
  const std::string& asked = settings.run.resume_from_checkpoint;
  if (asked == "auto") {
    find_newest_whole_checkpoint();
  } else if (!asked.empty()) {
    world.together([&] { resumed_.emplace(asked, world.rank(), world.size()).verify(world.rank(), world.size()); });
  }
  const bool is_own = world.is_first() && resumed_ && same_folder(resumed_->folder() / "..", folder_);
  continues_own_run_ = world.all().max(is_own ? 1 : 0) > 0;
  world.on_first_rank([&] { may_be_finished_ = check_may_replace(); });
}

void OutputFolder::check_spares_inputs() const {
  std::vector<fs::path> replaced = list_checkpoints(folder_);
  replaced.push_back(folder_);
  const ModelSettings& model = settings_.job.model;
  const JobSettings& job = settings_.job;
  for (const std::string& input : {model.name_or_path, model.lora.model_dir, model.tokenizer_name_or_path,
                                   job.reference_name_or_path, job.online ? job.online->rewards.model_path : ""}) {
    if (std::ranges::none_of(replaced, [&](const fs::path& path) { return same_folder(path, input); })) continue;
    throw InputError("output_dir {} would replace {}, which this job reads. Choose another.", folder_.string(), input);
  }
}

// The damage, if there is any. A checkpoint that only cannot be read may be the best there is, so that ends the job.
std::string OutputFolder::try_to_resume(const std::string& folder) {
  std::string damage;
  world_.together([&] {
    try {
      resumed_.emplace(folder, world_.rank(), world_.size()).verify(world_.rank(), world_.size());
    } catch (const Damage& failure) {
      damage = failure.what();
    }
  });
  damage = std::ranges::max(world_.all().all_gather_text(damage));
  if (!damage.empty()) resumed_.reset();
  return damage;
}

void OutputFolder::find_newest_whole_checkpoint() {
  std::vector<fs::path> candidates;
  world_.on_first_rank([&] { candidates = list_checkpoints(folder_); });
  for (size_t i = 0; !resumed_; ++i) {
    const std::string folder = world_.all().broadcast_text(i < candidates.size() ? candidates[i].string() : "");
    if (folder.empty() && i > 0) log_warning("no checkpoint in {} is whole, so none is resumed.", folder_.string());
    if (folder.empty()) return;
    if (const std::string damage = try_to_resume(folder); !damage.empty())
      log_warning("passing over {}: {}", folder, damage);
  }
}

// True if that depends on whether the model is this recipe's own.
bool OutputFolder::check_may_replace() const {
  if (settings_.run.overwrite_output_dir || continues_own_run_) return false;
  // `auto` has found no checkpoint whole, and starts afresh.
  const bool is_auto = settings_.run.resume_from_checkpoint == "auto";
  const bool has_model = holds_model_weights(folder_);
  const bool has_checkpoints = !is_auto && !list_checkpoints(folder_).empty();
  if (has_checkpoints || (has_model && !(is_auto && model_follows_recipe(folder_))))
    refuse_to_replace(has_model, has_checkpoints);
  return has_model;
}

void OutputFolder::refuse_to_replace(bool has_model, bool has_checkpoints) const {
  throw InputError(
      "output_dir {} already holds {}. Choose another folder, or set {}overwrite_output_dir to replace it.",
      folder_.string(), has_model ? "a model" : "a run's checkpoints",
      has_checkpoints && settings_.run.resume_from_checkpoint.empty()
          ? "resume_from_checkpoint to auto to go on with that run, or "
          : "");
}

bool OutputFolder::holds_result_of(const std::string& recipe) const {
  world_.on_first_rank([&] {
    if (may_be_finished_ &&
        what_is_trained(read_file(folder_ / kRecipeFile)) != what_is_trained(kRecipeHeading + recipe))
      refuse_to_replace(/*has_model=*/true, /*has_checkpoints=*/false);
  });
  return world_.all().max(may_be_finished_ ? 1 : 0) > 0;
}

// Those that `auto` does not go on from are those that it has passed over, and they may yet be mended.
bool OutputFolder::replaces_checkpoints() const {
  return settings_.run.overwrite_output_dir && !continues_own_run_ && settings_.run.resume_from_checkpoint != "auto";
}

bool OutputFolder::is_own(const fs::path& checkpoint) const {
  return continues_own_run_ &&
         std::stoll(checkpoint.filename().string().substr(kCheckpointPrefix.size())) <= resumed_->state().step;
}

int64_t OutputFolder::own_checkpoints() const {
  return std::ranges::count_if(list_checkpoints(folder_), [&](const fs::path& path) { return is_own(path); });
}

std::optional<int64_t> OutputFolder::free_bytes() const {
  std::error_code failure;
  const fs::space_info space = fs::space(folder_, failure);
  if (failure || space.capacity == 0) return std::nullopt;
  auto bytes = static_cast<int64_t>(std::min<uintmax_t>(space.available, uintmax_t{1} << 62));
  for (const fs::path& path : litter_in(folder_)) bytes += bytes_in(path);
  for (const fs::path& path : list_checkpoints(folder_)) bytes += replaces_checkpoints() ? bytes_in(path) : 0;
  return bytes;
}

// A later `auto` must not take a checkpoint for this run's if it is of a replaced run, unreadable, or beyond the one
// that is resumed. Only the first kind is deleted.
void OutputFolder::clear_the_way() const {
  if (!resumed_ && !replaces_checkpoints() && !list_checkpoints(folder_).empty()) {
    for (const char* log : {kMetricsFile, kSamplesFile}) {
      if (fs::exists(folder_ / log)) set_aside(folder_ / log);
    }
  }
  for (const fs::path& folder : list_checkpoints(folder_)) {
    if (is_own(folder)) break;
    if (replaces_checkpoints()) {
      doom(folder);
    } else if (!resumed_ || !same_folder(folder, resumed_->folder())) {
      set_aside(folder);
    }
  }
  for (const fs::path& path : litter_in(folder_)) remove_path(path);
  // If this job is killed, the timers of an earlier one must not pass for its own.
  std::error_code none;
  fs::remove(folder_ / kTimersFile, none);
  const fs::path recipe = folder_ / kRecipeFile;
  if (fs::exists(recipe) && !read_file(recipe).starts_with(kRecipeHeading)) set_aside(recipe);
}

void OutputFolder::open(const std::string& recipe) const {
  world_.on_first_rank([&] {
    check_is_held();
    clear_the_way();
    write_file(folder_ / kRecipeFile, kRecipeHeading + recipe);
  });
  world_.together([&] {
    if (fs::exists(folder_ / kRecipeFile)) return;
    throw InputError("output_dir {} is not shared by all nodes. Choose a folder on a shared file system.",
                     folder_.string());
  });
}

void OutputFolder::prepare_to_publish() const {
  check_is_held();
  for (const char* log : {kMetricsFile, kSamplesFile}) {
    if (fs::exists(folder_ / log)) sync_to_disk(folder_ / log);
  }
}

void OutputFolder::prune(std::optional<int64_t> kept_step, const OnProgress& on_progress) const {
  check_is_held();
  std::vector<fs::path> older = list_checkpoints(folder_);
  if (!older.empty()) older.erase(older.begin());
  int64_t room = settings_.run.save_total_limit.value() - 1;
  if (kept_step) room -= static_cast<int64_t>(std::erase(older, checkpoint(*kept_step)));
  for (const fs::path& folder : older) {
    if (room-- > 0) continue;
    const fs::path doomed = doom(folder);
    // A link's target is not the run's to remove.
    if (!fs::is_symlink(doomed)) {
      for (const fs::path& part : std::vector<fs::path>(fs::directory_iterator(doomed), {})) {
        remove_path(part);
        on_progress();
      }
    }
    remove_path(doomed);
  }
}

fs::path OutputFolder::checkpoint(int64_t step) const { return folder_ / fmt::format("{}{}", kCheckpointPrefix, step); }

}  // namespace preftune
