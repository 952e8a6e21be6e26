// The run that overwrite_output_dir replaces. It waits in a hidden folder of output_dir, where `auto` does not see it,
// until the new run has saved. If the new run ends before that, the old one gets its place back.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>

namespace preftune::output {

// Whether a checkpoint of ours, or the record of a model that we wrote, lies in `output_dir` itself.
bool holds_saved_run(const std::filesystem::path& output_dir);

bool holds_replaced_run(const std::filesystem::path& output_dir);
int64_t bytes_of_replaced_runs(const std::filesystem::path& output_dir);
// What removing the run that lies in `output_dir` itself would free.
int64_t bytes_of_saved_run(const std::filesystem::path& output_dir);

// Moves all that is ours of the run in `output_dir` out of the way. A checkpoint or a model that is not known to be
// that run's is set aside for good.
void step_aside(const std::filesystem::path& output_dir);

// Undoes a move in either direction that a kill has cut short, and ends a removal.
void settle_replaced_runs(const std::filesystem::path& output_dir);

// Puts the last replaced run back, if there is one and its successor has saved nothing. The successor's logs are set
// aside.
void restore_replaced_run(const std::filesystem::path& output_dir);

void remove_replaced_runs(const std::filesystem::path& output_dir, const std::function<void()>& on_progress = [] {});

// For a successor that has ended. If it was told to save neither a checkpoint nor a model, a replaced run that has one
// becomes earlier-run. Any other is removed.
void conclude_replacement(const std::filesystem::path& output_dir);

}  // namespace preftune::output
