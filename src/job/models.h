// The models that a job names, opened but not loaded, and the files that it reads, which its output must spare.
#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "job/settings.h"
#include "load/model_source.h"

namespace preftune::job {

// It has been given as many rows of embeddings as its student, so that a tensor group divides both alike.
struct TeacherSource {
  load::ModelSource source;
  int64_t compared_tokens = 0;  // The rows that both had to begin with.
};

struct Models {
  load::ModelSource policy;
  std::optional<load::ModelSource> reference;  // Only if it is another model than the policy's starting weights.
  std::optional<load::ModelSource> reward_model;
  std::optional<TeacherSource> teacher;
};

// These are collective, and give nothing if the settings name no such model.
std::optional<load::ModelSource> open_reference(const parallel::World& world, const JobSettings& settings,
                                                const load::ModelSource& policy, hf::ModelParts parts);
std::optional<load::ModelSource> open_reward_model(const parallel::World& world, const RewardSettings& settings,
                                                   hf::ModelParts parts);
// Throws InputError unless each of the student's tokens has the same id in the teacher.
std::optional<TeacherSource> open_teacher(const parallel::World& world, const JobSettings& settings,
                                          const load::ModelSource& student, hf::ModelParts parts);

// Collective. The settings, checked against the model's vocabulary and with its EOS tokens.
generate::GenerationSettings generation_for(const parallel::World& world, const load::ModelSource& source,
                                            generate::GenerationSettings settings);

// The base's folder, the adapter's and the tokenizer's.
std::vector<std::filesystem::path> inputs_of(const load::ModelSource& source);

// The data files on this machine's disks, and the chat templates. Reads the data's folders, so one rank calls it.
std::vector<std::filesystem::path> files_named_by(const JobSettings& settings);

}  // namespace preftune::job
