#include "checkpoint/run_files.h"

#include <algorithm>
#include <array>
#include <fstream>
#include <set>

#include "base/ascii.h"
#include "base/error.h"
#include "base/files.h"
#include "base/log.h"
#include "base/paths.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/manifest.h"
#include "hf/adapter.h"
#include "hf/model_record.h"
#include "io/digest.h"
#include "io/file.h"
#include "io/set_aside.h"

namespace preftune::checkpoint {
namespace fs = std::filesystem;
namespace {

constexpr std::string_view kRecipeHeading = "# Written by preftune: every setting of this run.\n";
constexpr std::string_view kRecipeChecksum = "# The checksum of the lines below, by which an edited file is kept: ";
constexpr std::string_view kReportChecksum = ",\n \"checksum\": ";

// Empty if it is no plain file.
std::string beginning_of(const fs::path& file) {
  if (!is_plain_file(file)) return "";
  std::string text(4096, '\0');
  std::ifstream stream(file, std::ios::binary);
  text.resize(stream.read(text.data(), std::ssize(text)).gcount());
  return text;
}

bool is_numbered(std::string_view name, std::string_view prefix, std::string_view suffix = "") {
  return name.size() > prefix.size() + suffix.size() && name.starts_with(prefix) && name.ends_with(suffix) &&
         is_digits(name.substr(prefix.size(), name.size() - prefix.size() - suffix.size()));
}

bool is_report_name(std::string_view name) {
  return std::ranges::count(std::array{kRecipeFile, kMetricsFile, kSamplesFile, kTimersFile, kTraceFile}, name) > 0;
}

bool is_state_name(std::string_view name) {
  return is_numbered(name, kCheckpointPrefix) || name == kReferenceScoresFolder;
}

// The first release's recipes have no checksum.
bool is_unedited_recipe(const std::string& text) {
  if (!std::string_view(text).substr(kRecipeHeading.size()).starts_with(kRecipeChecksum)) return true;
  return text == recipe_file_text(text.substr(text.find('\n', kRecipeHeading.size()) + 1));
}

bool is_unedited_report(std::string_view text) {
  const size_t end = text.rfind(kReportChecksum);
  return end != std::string_view::npos && text.substr(end) == report_ending(io::sha256(text.substr(0, end)));
}

// A killed job may have cut the last line anywhere, and a crashed host may have left zeros in its place.
bool has_only_our_lines(const fs::path& log) {
  constexpr std::string_view kStart = R"({"step":)";
  std::ifstream stream(log, std::ios::binary);
  for (std::string line; std::getline(stream, line);) {
    const bool is_cut = stream.eof();
    if (is_cut) line.resize(std::min(line.size(), line.find('\0')));
    if (is_cut && kStart.starts_with(line)) break;
    if (!line.starts_with(kStart) || line[kStart.size()] == ' ' || (!is_cut && !line.ends_with('}'))) return false;
  }
  return true;
}

// The user names that file, so only its lines tell.
bool is_answers_file(const fs::path& file) {
  const fs::path folder = file.parent_path();
  if (!beginning_of(folder / kRecipeFile).starts_with(kRecipeHeading) && !is_here(folder / hf::kModelRecordFile))
    return false;
  if (!beginning_of(file).starts_with("{\"")) return false;
  std::ifstream stream(file, std::ios::binary);
  std::string line;
  std::getline(stream, line);
  return line.ends_with("]}") &&
         std::ranges::all_of(std::array{"greedy", "completion", "completion_ids"},
                             [&](auto key) { return line.find(fmt::format("\"{}\":", key)) != std::string::npos; });
}

// "earlier-2-metrics.jsonl" gives "metrics.jsonl".
std::string_view first_name_of(std::string_view name) {
  while (name.starts_with(io::kEarlierPrefix)) {
    name.remove_prefix(io::kEarlierPrefix.size());
    const size_t dash = name.find('-');
    if (dash != name.npos && is_digits(name.substr(0, dash))) name.remove_prefix(dash + 1);
  }
  return name;
}

// Whether the way to `path` leads through a name that we use in `output_dir`.
bool passes_our_name(const fs::path& path, const fs::path& output_dir) {
  for (fs::path part = path; part.has_relative_path(); part = part.parent_path()) {
    const std::string name = part.filename();
    const bool is_ours = is_report_name(name) || is_state_name(name) || hf::is_part_of_model(name) ||
                         name == "additional_chat_templates" || name.starts_with(kReplacedRunPrefix);
    if (std::error_code absent; is_ours && fs::equivalent(part.parent_path(), output_dir, absent)) return true;
  }
  return false;
}

// `name` is the path inside the checkpoint.
bool is_checkpoint_file(std::string_view name) {
  constexpr std::string_view kInModel = "model/";
  if (name.ends_with(".partial")) return true;  // A save that was cut short leaves these, and the ranks' entries.
  if (!name.starts_with(kInModel))
    return name == kManifestFile || is_numbered(name, "rank-", ".h5") || is_numbered(name, "rank-", ".entry");
  return hf::is_model_file(name.substr(kInModel.size())) || name.substr(kInModel.size()) == hf::kAdapterConfigFile;
}

bool file_ends_with(const fs::path& file, const std::string& ending) {
  std::string text(ending.size(), '\0');
  std::ifstream stream(file, std::ios::binary);
  return stream.seekg(-std::ssize(text), std::ios::end).read(text.data(), std::ssize(text)) && text == ending;
}

bool is_renumbered(const fs::path& checkpoint) {
  const std::string number = checkpoint.filename().string().substr(kCheckpointPrefix.size());
  // A manifest ends with its step, which saves parsing a million pieces at each listing.
  if (file_ends_with(checkpoint / kManifestFile, fmt::format("\"step\": {}\n}}\n", number))) return false;
  const std::optional<Manifest> manifest = intact_manifest(checkpoint);
  return manifest && number != std::to_string(manifest->step);
}

// The small files that are not as the manifest has them, by their paths inside the checkpoint.
std::set<fs::path> edited_files(const fs::path& checkpoint) {
  std::set<fs::path> edited;
  std::optional<Manifest> manifest = intact_manifest(checkpoint);
  if (!manifest) return edited;  // A save or a removal was cut short.
  for (const std::string& name : hf::list_model_files(checkpoint / kModelFilesFolder))
    manifest->model_files.try_emplace(name);
  for (const auto& [name, saved] : manifest->model_files) {
    const fs::path inside = fs::path(kModelFilesFolder) / name;
    if (is_plain_file(checkpoint / inside) && io::sha256(read_file(checkpoint / inside)) != saved.sha256)
      edited.insert(inside);
  }
  return edited;
}

void move_foreign_files(const fs::path& checkpoint, const fs::path& inside, const std::set<fs::path>& edited,
                        const fs::path& keep_in) {
  for (const fs::path& path : std::vector<fs::path>(fs::directory_iterator(checkpoint / inside), {})) {
    const fs::path name = inside / path.filename();
    if ((name == kModelFilesFolder || name == "model/additional_chat_templates") && !fs::is_symlink(path) &&
        is_folder(path)) {
      move_foreign_files(checkpoint, name, edited, keep_in);
    } else if ((!is_checkpoint_file(name.string()) || edited.contains(name)) &&
               !path.filename().string().starts_with(".nfs")) {
      const fs::path kept = keep_in / name;
      io::move_path(path, is_in_its_folder(kept) ? io::unused_earlier_name(kept) : kept);
    }
  }
}

bool has_our_form(const fs::path& file) {
  if (std::error_code unknown; !is_plain_file(file) || fs::is_symlink(file, unknown)) return false;
  const std::string text = beginning_of(file);
  const std::string whole_name = file.filename();
  const std::string_view name = first_name_of(whole_name);
  if (name == kRecipeFile) return text.starts_with(kRecipeHeading) && is_unedited_recipe(read_file(file));
  if (name == kTimersFile) return text.find("\"wall_seconds\"") != std::string::npos;
  if (name == kTraceFile) return text.starts_with(R"({"displayTimeUnit":"ms","traceEvents":[)");
  return has_only_our_lines(file);
}

}  // namespace

std::string report_ending(std::string_view sha256) {
  return fmt::format("{}\"{:.16}\"\n}}\n", kReportChecksum, sha256);
}

void clear_way_for_report(const fs::path& file) {
  if (is_in_its_folder(file) && !reads_as_ours(file)) io::set_aside(file);
}

std::string recipe_file_text(const std::string& settings) {
  return fmt::format("{}{}{:.16}\n{}", kRecipeHeading, kRecipeChecksum, io::sha256(settings), settings);
}

bool is_our_folder(const fs::path& folder) {
  return beginning_of(folder / kRecipeFile).starts_with(kRecipeHeading) || hf::ModelRecord::in(folder) ||
         !list_our_checkpoints(folder).empty();
}

bool reads_as_ours(const fs::path& file) {
  return has_our_form(file) && (file.extension() != ".json" || is_unedited_report(read_file(file)));
}

bool is_our_checkpoint(const fs::path& folder) {
  if (beginning_of(folder / kManifestFile).find("\"preftune-checkpoint\"") != std::string::npos) return true;
  // A manifest that cannot be read must end a resume, and not hide its checkpoint.
  if (!is_missing(folder / kManifestFile) && !std::ifstream(folder / kManifestFile)) return true;
  return is_in_its_folder(folder / shard_file_name(0));
}

std::vector<fs::path> list_our_checkpoints(const fs::path& output_dir) {
  std::vector<fs::path> folders = list_checkpoints(output_dir);
  std::erase_if(folders, [](const fs::path& folder) { return !is_our_checkpoint(folder) || is_renumbered(folder); });
  return folders;
}

void check_is_outside_checkpoints(const fs::path& folder, std::string_view what) {
  const fs::path resolved = real_path(folder);
  const auto is_checkpoint = [](const fs::path& path) { return is_here(path / shard_file_name(0)); };
  bool is_inside = is_checkpoint(resolved);
  for (fs::path part = resolved; part.has_relative_path(); part = part.parent_path())
    is_inside |= part.filename() == kModelFilesFolder && is_checkpoint(part.parent_path());
  if (is_inside)
    throw InputError("{}: is a checkpoint, or part of a checkpoint. Give another folder for {}.", folder.string(),
                     what);
}

void remove_checkpoint(const fs::path& folder, const fs::path& keep_in, const std::function<void()>& on_progress) {
  // A link's target is not ours to remove.
  if (is_folder(folder) && !fs::is_symlink(folder)) {
    move_foreign_files(folder, "", edited_files(folder), keep_in);
    for (const fs::path& part : std::vector<fs::path>(fs::directory_iterator(folder), {})) {
      io::remove_path(part);
      on_progress();
    }
  }
  io::remove_path(folder);
}

bool is_run_output(const fs::path& path) {
  for (fs::path part = fs::absolute(path); part.has_relative_path(); part = part.parent_path()) {
    const std::string whole_name = part.filename();
    const std::string_view name = first_name_of(whole_name);
    const bool was_set_aside = name != whole_name && name == "model";
    const bool may_be_ours = is_state_name(name)    ? is_our_checkpoint(part)
                             : is_report_name(name) ? has_our_form(part)
                                                    : was_set_aside || hf::is_part_of_model(name);
    if (may_be_ours && is_our_folder(part.parent_path())) return true;
  }
  return is_answers_file(fs::absolute(path));
}

// The second pass resolves a link that follows a folder which does not exist yet, as in "new/../link".
fs::path real_path(const fs::path& path) {
  std::error_code unknown;
  const fs::path real = fs::weakly_canonical(fs::weakly_canonical(fs::absolute(path), unknown), unknown);
  return real.has_filename() ? real : real.parent_path();
}

std::optional<fs::path> endangered_by(const fs::path& input, const fs::path& output_dir) {
  const fs::path output = real_path(output_dir);
  const auto is_endangered = [&](const fs::path& path) {
    return passes_our_name(fs::absolute(path).lexically_normal(), output) || passes_our_name(real_path(path), output);
  };
  if (std::error_code absent; fs::equivalent(input, output, absent) || is_endangered(input)) return input;
  std::error_code no_folder;
  for (const fs::directory_entry& entry : fs::directory_iterator(input, no_folder)) {
    if (hf::is_part_of_model(entry.path().filename().string()) && is_endangered(entry.path())) return entry.path();
  }
  return std::nullopt;
}

}  // namespace preftune::checkpoint
