// Makes a job's RunIdentity from its settings, its rows and the models that it has opened.
#pragma once

#include <optional>

#include "checkpoint/checkpoint.h"
#include "datasets/job_rows.h"
#include "hf/run_identity.h"
#include "job/models.h"
#include "job/settings.h"

namespace preftune::output {

// The entries that are not settings as the user gave them, but what those have come to.
inline constexpr const char* kStepsEntry = "max_steps";
inline constexpr const char* kPrecisionEntry = "precision";
inline constexpr const char* kBatchSizeEntry = "global_batch_size";
inline constexpr const char* kBatchFactorsEntry = "per_device_train_batch_size x gradient_accumulation_steps";
inline constexpr const char* kPackingEntry = "packing";
inline constexpr const char* kKlCorrectionEntry = "use_bias_correction_kl";
inline constexpr const char* kRouterLossEntry = "the default of router_aux_loss_coef";
// These three end in hf::kFilesOf.
inline constexpr const char* kRewardScriptEntry = "the script of reward_command.files";
inline constexpr const char* kRewardModulesEntry = "the modules of reward_funcs.files";
inline constexpr const char* kEnvironmentCodeEntry = "the environment's code.files";
inline constexpr const char* kGenerationUpdatesEntry = "steps_per_generation / gradient_accumulation_steps";
inline constexpr const char* kHeldOutEntry = "eval_dataset";

struct OpenedJob {
  const job::TrainSettings& settings;
  job::Models& models;
  const datasets::JobRows& rows;
  int64_t batch_size;
  int64_t total_steps;
  DType precision;
  const objectives::ObjectiveSettings& objective;
};

// Collective. Adds the entries of the model in this role. `source` is null if the job has no such model.
void add_model(const parallel::World& world, hf::RunIdentity& identity, const std::string& role,
               load::ModelSource* source);

// Collective.
hf::RunIdentity identify(const parallel::World& world, const OpenedJob& job);

// A checkpoint's identity, and a job's in the same terms.
struct IdentityPair {
  hf::RunIdentity then;
  hf::RunIdentity now;
};

// `now` is what identify() gave. The first release recorded less, and partly in other forms, which this works out for
// the job too. The rest of its settings are taken from `recipe`, the text of that run's recipe.yaml, if there is one.
IdentityPair pair_with(const checkpoint::Checkpoint& checkpoint, const std::string& recipe, const OpenedJob& job,
                       hf::RunIdentity now);

// The entries on which the reference's scores depend.
bool decides_reference(const std::string& entry);

}  // namespace preftune::output
