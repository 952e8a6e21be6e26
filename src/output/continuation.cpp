#include "output/continuation.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "base/number_text.h"
#include "base/words.h"
#include "hf/model_writer.h"
#include "output/saving.h"

namespace preftune::output {
namespace {

using IdentityChanges = std::vector<hf::IdentityChange>;

void forget(IdentityChanges& changes, std::string_view name) {
  std::erase_if(changes, [&](const hf::IdentityChange& change) { return change.name == name; });
}

// What may change between two steps of a run, as the optimiser's settings may, without changing what is optimised.
bool is_adjustable(const hf::IdentityChange& change, const job::RunSettings& settings) {
  const std::string& name = change.name;
  return settings.adjustable.contains(name) || name == kStepsEntry || name == kPrecisionEntry ||
         name == kHeldOutEntry || name == kRewardScriptEntry || name == kRewardModulesEntry ||
         name == kEnvironmentCodeEntry;
}

bool only_decides_batches(const std::string& name) {
  return name == "dataset" || name == "dataset.mismatched" || name == "seed" || name == "shuffle" ||
         name == "global_batch_size";
}

// For a job that would take no step. What the user has left to the hardware is no change of theirs.
IdentityChanges changes_asked_for(const hf::RunIdentity& then, const hf::RunIdentity& now,
                                  const job::TrainSettings& settings) {
  IdentityChanges changes = then.changes_to(now);
  if (!settings.job.runtime.precision) forget(changes, kPrecisionEntry);
  return changes;
}

constexpr std::string_view kOtherTensors = "A resume cannot switch between full training and LoRA, or change the rank.";

// An adapter's entry begins with its rank and a comma. It is empty for full training.
bool trains_other_tensors(const hf::RunIdentity& then, const hf::RunIdentity& now) {
  const auto rank = [](const std::string& adapter) { return adapter.substr(0, adapter.find(',')); };
  return then.has("adapter") && rank(then.text("adapter")) != rank(now.text("adapter"));
}

// The condition on changed_resume, after changes that may or may not give other tensors.
std::string_view proviso(const IdentityChanges& changes) {
  const auto may_reshape = [](const hf::IdentityChange& change) {
    return change.name == "adapter" || change.name == "objective" ||
           change.name == std::string(hf::kBaseModel) + hf::kConfigOf;
  };
  return std::ranges::any_of(changes, may_reshape) ? ", if the trained tensors keep their names and shapes" : "";
}

// Why the optimiser must start afresh, or nothing. Muon's momentum is no first moment of AdamW's.
std::string lack_of_moments(const checkpoint::Checkpoint& checkpoint, const hf::RunIdentity& then,
                            const hf::RunIdentity& now) {
  if (!has_moments(checkpoint)) return "has no optimizer state, since it was saved with save_only_model";
  const bool was_muon = then.text("optim") == "muon";
  if (was_muon == (now.text("optim") == "muon")) return "";
  return was_muon ? "has Muon's state, and optim is now AdamW" : "has AdamW's state, and optim is now muon";
}

// How a finished run could go on with these changes.
std::string way_on(const EarlierRun& earlier, const IdentityChanges& changes, const hf::RunIdentity& then,
                   const hf::RunIdentity& now, const job::RunSettings& settings) {
  if (trains_other_tensors(then, now)) return std::string(kOtherTensors);
  if (earlier.resumed == nullptr) return "It has no checkpoint to go on from.";
  if (earlier.is_out_of_patience) return "It stopped early. To train it further, raise early_stopping_patience.";
  const auto adjusts = [&](const hf::IdentityChange& change) { return is_adjustable(change, settings); };
  const bool is_allowed = settings.allows_changed_resume || (std::ranges::all_of(changes, adjusts) &&
                                                             lack_of_moments(*earlier.resumed, then, now).empty());
  const bool asks_for_a_batch = std::ranges::count(changes, kBatchFactorsEntry, &hf::IdentityChange::name) > 0;
  const int64_t steps = std::max(earlier.state.step, earlier.finished == nullptr ? 0 : earlier.finished->step);
  return fmt::format("To train it further, raise max_steps or num_train_epochs beyond its {}{}{}.{}",
                     counted(steps, "step"), is_allowed ? "" : ", and set changed_resume to allow", proviso(changes),
                     asks_for_a_batch ? " It keeps its batch unless you set global_batch_size." : "");
}

[[noreturn]] void refuse_as_finished(const std::filesystem::path& where, const IdentityChanges& changes,
                                     std::string_view way_on) {
  throw InputError(
      "{} holds a finished run, which was trained with {}. {} For a new run, choose another output_dir, or set "
      "overwrite_output_dir and leave out resume_from_checkpoint.",
      where.string(), describe(changes), way_on);
}

// Whether the folder holds all that this job would write.
bool holds_result(const EarlierRun& earlier, const OpenedJob& job, const hf::RunIdentity& now) {
  const hf::ModelRecord& record = *earlier.finished;
  const job::RunSettings& run = job.settings.run;
  IdentityChanges changes = changes_asked_for(record.identity, now, job.settings);
  if (!changes.empty()) {
    refuse_as_finished(run.output_dir, changes, way_on(earlier, changes, record.identity, now, run));
  }
  if (!run.saves_final_model) return true;
  if (record.dtype.empty()) return false;
  // What `auto` comes to is known only from the weights, so a type that was asked for does not stand in for it.
  const bool has_dtype = run.save_dtype ? name_of(*run.save_dtype) == record.dtype : !record.dtype_was_asked;
  const std::string outdated = fmt::to_string(fmt::join(hf::outdated_files(record, job.models.policy.files), ", "));
  if (has_dtype && outdated.empty()) return true;
  // The model can be written again, but only from its last step.
  if (earlier.resumed != nullptr && earlier.resumed->state().step == record.step) {
    if (!outdated.empty()) log_info("the model is written again, because the input now differs in {}", outdated);
    return false;
  }
  if (has_dtype) {
    throw InputError(
        "{} holds this run's weights, but the input now differs in {}, and there is no checkpoint of the last step to "
        "write the model again from. Restore the input, or make the same change in that folder by hand.",
        run.output_dir.string(), outdated);
  }
  changes.push_back({"save_dtype", fmt::format("save_dtype {}, not {}", record.dtype,
                                               run.save_dtype ? name_of(*run.save_dtype) : "auto")});
  refuse_as_finished(run.output_dir, changes, "It has no checkpoint of its last step.");
}

// With no step left, recipe.yaml would come to show settings that nothing was trained with.
void check_nothing_changes(const EarlierRun& earlier, const IdentityPair& pair, const job::TrainSettings& settings) {
  const checkpoint::Checkpoint& checkpoint = *earlier.resumed;
  IdentityChanges changes = changes_asked_for(pair.then, pair.now, settings);
  // A run that was stopped may be ended where it stands.
  const bool was_stopped =
      !earlier.is_out_of_patience && exact_number<int64_t>(pair.then.text(kStepsEntry)) > checkpoint.state().step;
  if (was_stopped) forget(changes, kStepsEntry);
  if (changes.empty()) return;
  if (was_stopped) {
    throw InputError(
        "{} was trained with {}, and this job would end there without a step. Restore the run's settings, or raise "
        "max_steps or num_train_epochs.",
        checkpoint.folder().string(), describe(changes));
  }
  refuse_as_finished(checkpoint.folder(), changes, way_on(earlier, changes, pair.then, pair.now, settings.run));
}

}  // namespace

Continuation continue_run(const EarlierRun& earlier, const OpenedJob& job, const hf::RunIdentity& now) {
  const job::TrainSettings& settings = job.settings;
  const auto steps_of_finished = [&] {
    return exact_number<int64_t>(earlier.finished->identity.text(kStepsEntry)).value_or(earlier.finished->step);
  };
  if (earlier.finished != nullptr) {
    // After an early stop, more patience asks for more steps too.
    const bool may_go_on =
        earlier.resumed != nullptr && !earlier.is_out_of_patience &&
        (job.total_steps > steps_of_finished() ||
         (job.total_steps > earlier.finished->step && earlier.resumed->state().step == earlier.finished->step));
    if (!may_go_on && holds_result(earlier, job, now)) return {.is_done = true};
  }
  if (earlier.resumed == nullptr) return {};

  const checkpoint::Checkpoint& checkpoint = *earlier.resumed;
  const std::string folder = checkpoint.folder().string();
  const TrainState& state = earlier.state;
  if (state.step > job.total_steps) {
    throw InputError("{} is at step {}, past this run's end at step {}. Raise max_steps or num_train_epochs.", folder,
                     state.step, job.total_steps);
  }
  const IdentityPair pair = pair_with(checkpoint, earlier.recipe, job, now);
  if ((state.step == job.total_steps || earlier.is_out_of_patience) && !state.unevaluated)
    check_nothing_changes(earlier, pair, settings);

  IdentityChanges changes = pair.then.changes_to(pair.now);
  if (std::ranges::count(changes, kBatchFactorsEntry, &hf::IdentityChange::name) > 0) {
    log_info("batch      stays at the resumed run's global_batch_size, {}", job.batch_size);
    forget(changes, kBatchFactorsEntry);
  }
  IdentityChanges refused = changes;
  std::erase_if(refused, [&](const hf::IdentityChange& change) { return is_adjustable(change, settings.run); });
  if (trains_other_tensors(pair.then, pair.now)) {
    throw InputError(
        "{} was trained with {}. {} Restore the run's settings, or start a new run from the model that preftune-merge "
        "makes of it.",
        folder, describe(refused), kOtherTensors);
  }
  if (!refused.empty() && !settings.run.allows_changed_resume) {
    const bool may_be_our_change = !hf::RunIdentity::of_notes(checkpoint.state().notes).has("objective") &&
                                   std::ranges::count(refused, "dataset", &hf::IdentityChange::name) > 0;
    throw InputError(
        "{} was trained with {}. Restore the run's settings and inputs, or set changed_resume to allow to go on with "
        "the new ones{}.{}",
        folder, describe(refused), proviso(refused),
        may_be_our_change ? " Release 0.1.0, which wrote it, made other tokens of some rows: see CHANGELOG.md." : "");
  }
  const std::string lack = lack_of_moments(checkpoint, pair.then, pair.now);
  const bool restarts_optimizer = !lack.empty() && state.step < job.total_steps && !earlier.is_out_of_patience;
  if (restarts_optimizer && !settings.run.allows_changed_resume) {
    throw InputError("{} {}. To go on from its weights with a fresh optimizer, set changed_resume to allow.", folder,
                     lack);
  }
  Continuation continuation{
      .keeps_reference = std::ranges::none_of(changes, decides_reference, &hf::IdentityChange::name),
      .keeps_objective = std::ranges::count(changes, "objective", &hf::IdentityChange::name) == 0,
      .keeps_moments = lack.empty(),
      .keeps_scores = std::ranges::all_of(refused, only_decides_batches, &hf::IdentityChange::name),
      .history = state.history};
  if (restarts_optimizer) {
    log_warning("{} {}, so the optimizer starts afresh.", folder, lack);
    continuation.history += fmt::format("After step {}, the optimizer started afresh.\n", state.step);
  }
  if (changes.empty()) return continuation;
  log_warning("{} was trained with {}. The run goes on with the change.", folder, describe(changes));
  if (state.step > 0)
    continuation.history += fmt::format("Up to step {}, it was trained with {}.\n", state.step, describe(changes));
  return continuation;
}

}  // namespace preftune::output
