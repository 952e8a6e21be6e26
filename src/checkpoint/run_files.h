// The files that a run leaves in its output_dir, and how they are told from a user's files of the same names. Only
// ours are ever removed or overwritten, and they are never read as data.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "io/set_aside.h"

namespace preftune::checkpoint {

inline constexpr const char* kRecipeFile = "recipe.yaml";
inline constexpr const char* kMetricsFile = "metrics.jsonl";
inline constexpr const char* kSamplesFile = "samples.jsonl";
inline constexpr const char* kTimersFile = "timers.json";
inline constexpr const char* kTraceFile = "trace.json";
inline constexpr const char* kReferenceScoresFolder = "reference-scores";
inline constexpr std::string_view kCheckpointPrefix = "checkpoint-";
inline constexpr std::string_view kReplacedRunPrefix = ".replaced-run-";

// All of recipe.yaml: these lines, under a heading by which the file is known as ours.
std::string recipe_file_text(const std::string& settings);

// Closes the JSON object of the timers or the trace with a checksum, given the SHA-256 of all the text before.
std::string report_ending(std::string_view sha256);
// Sets aside what a user has put under the name of one of those two while the job ran.
void clear_way_for_report(const std::filesystem::path& file);

// Whether a run or a merge of ours has written to this folder.
bool is_our_folder(const std::filesystem::path& folder);

// Whether the recipe, a log, the timers or the trace is as we write it. Its name says which it would be. A log
// with a line of another form is the user's, and so is any of the others once it has been edited.
bool reads_as_ours(const std::filesystem::path& file);

// Whether the folder is a checkpoint of ours, even a damaged one, as against another trainer's.
bool is_our_checkpoint(const std::filesystem::path& folder);
// Those of list_checkpoints() that are. Resuming and pruning go by the number, so one that has been given another
// step's is left out, as the user's.
std::vector<std::filesystem::path> list_our_checkpoints(const std::filesystem::path& output_dir);

// Throws InputError if `folder`, where `what` is to be written, is a checkpoint or lies in a checkpoint's model/. A
// model beside a manifest would be loaded in place of it. A folder of its own in a checkpoint does no harm.
void check_is_outside_checkpoints(const std::filesystem::path& folder, std::string_view what);

// Removes a checkpoint of ours. What was put into it, or edited there, moves to the folder `keep_in`.
void remove_checkpoint(
    const std::filesystem::path& folder, const std::filesystem::path& keep_in,
    const std::function<void()>& on_progress = [] {});

// Whether this file or folder is, or lies in, something that a run or a merge has written.
bool is_run_output(const std::filesystem::path& path);

// Where `path` will lead once its folders have been made: absolute, and without links or "..".
std::filesystem::path real_path(const std::filesystem::path& path);

// `input` is a file, or a model's folder. Returns it, or one of its files, if writing a run or a model to `output_dir`
// could replace or move that. Links and ".." are followed in both.
std::optional<std::filesystem::path> endangered_by(const std::filesystem::path& input,
                                                   const std::filesystem::path& output_dir);

}  // namespace preftune::checkpoint
