#include "job/models.h"

#include "base/error.h"
#include "base/paths.h"
#include "data/files/data_folder.h"
#include "data/files/sources.h"
#include "load/folder_files.h"

namespace preftune::job {
namespace {

// A data set on the hub lies in the hub's cache.
bool may_be_local(const data::DataSource& source) {
  return is_here(source.name) || data::is_glob(source.name) ||
         (!source.data_files.empty() && source.name.find('/') == std::string::npos);
}

std::vector<data::SlicedFiles> slices_if_any(const data::DataSource& source) {
  try {
    return may_be_local(source) ? data::find_files(source).slices : std::vector<data::SlicedFiles>{};
  } catch (const InputError&) {
    return {};  // Whoever reads the rows reports that.
  }
}

void check_same_tokens(const load::ModelSource& model, const load::ModelSource& reference) {
  const text::Tokenizer& ours = model.encoder->tokenizer();
  const text::Tokenizer& theirs = reference.encoder->tokenizer();
  bool same = (theirs.size() == ours.size() || theirs.size() == ours.size() - model.gained_tokens) &&
              reference.config.vocabulary >= std::min<int64_t>(theirs.size(), model.config.vocabulary);
  for (int32_t token = 0; same && token < theirs.size(); ++token) {
    same = ours.token_of(token) == theirs.token_of(token);
  }
  if (same) return;
  throw InputError("ref_model_name_or_path: {} has other tokens than {}. Use a reference with the same tokenizer.",
                   reference.name, model.name);
}

// Rows of an embedding beyond its tokenizer's tokens are padding, so the two models may have different numbers of them.
void check_teacher_vocabulary(const load::ModelSource& student, const load::ModelSource& teacher) {
  const auto refuse = [&](const std::string& difference) {
    throw InputError(
        "teacher_model_name_or_path: {} has another vocabulary than {}: {}. Distillation compares the two models' "
        "probabilities token by token. Choose a teacher with the student's tokenizer.",
        teacher.name, student.name, difference);
  };
  const text::Tokenizer& ours = student.encoder->tokenizer();
  const text::Tokenizer& theirs = teacher.encoder->tokenizer();
  for (int32_t id = 0; id < std::min(ours.size(), theirs.size()); ++id) {
    if (ours.token_of(id) == theirs.token_of(id)) continue;
    refuse(fmt::format("token {} is {:?} in the teacher, and {:?} in the student", id, theirs.token_of(id).value_or(""),
                       ours.token_of(id).value_or("")));
  }
  if (ours.size() != theirs.size()) {
    refuse(fmt::format("the teacher has {} tokens, and the student {}{}", theirs.size(), ours.size(),
                       student.gained_tokens > 0 ? ", with those that chat_template or special_tokens has added" : ""));
  }
  if (const int64_t used = std::min<int64_t>(ours.size(), student.config.vocabulary); teacher.config.vocabulary < used)
    refuse(fmt::format("the teacher has embeddings for {} tokens, and the student for {}", teacher.config.vocabulary,
                       used));
}

}  // namespace

std::optional<load::ModelSource> open_reference(const parallel::World& world, const JobSettings& settings,
                                                const load::ModelSource& policy, hf::ModelParts parts) {
  if (settings.reference_name_or_path.empty()) return std::nullopt;
  load::ModelSource reference = load::open_model(world, policy.reference_settings(settings.reference_model()), parts);
  if (parts == hf::ModelParts::kConfig) return reference;
  world.run_and_agree([&] { check_same_tokens(policy, reference); });
  // New tokens start in the reference as they do in the policy.
  const int64_t tokens = policy.encoder->tokenizer().size();
  if (policy.gained_tokens > 0 && reference.config.vocabulary < tokens) reference.resize_vocabulary(tokens);
  return reference;
}

std::optional<load::ModelSource> open_reward_model(const parallel::World& world, const RewardSettings& settings,
                                                   hf::ModelParts parts) {
  if (settings.model_path.empty()) return std::nullopt;
  load::ModelSource source =
      load::open_model(world,
                       {.name_or_path = settings.model_path,
                        .chat_template = settings.model_chat_template,
                        .format = settings.model_in_4bit ? WeightFormat::kNf4 : WeightFormat::kFloat,
                        .heads = load::Heads::kReward},
                       parts);
  world.run_and_agree([&] { source.check_length(settings.model_max_length.value_or(0), "reward_model_max_length"); });
  return source;
}

std::optional<TeacherSource> open_teacher(const parallel::World& world, const JobSettings& settings,
                                          const load::ModelSource& student, hf::ModelParts parts) {
  if (!settings.teacher) return std::nullopt;
  load::ModelSource teacher = load::open_model(world,
                                               {.name_or_path = settings.teacher->name_or_path,
                                                .revision = settings.teacher->revision,
                                                .random_init = settings.teacher->random_init,
                                                .seed = settings.model.seed + 1,  // Else it could equal the student.
                                                .format = settings.teacher->format},
                                               parts);
  if (parts != hf::ModelParts::kConfig) world.run_and_agree([&] { check_teacher_vocabulary(student, teacher); });
  const int64_t compared = std::min<int64_t>(teacher.config.vocabulary, student.config.vocabulary);
  if (teacher.config.vocabulary != student.config.vocabulary) teacher.resize_vocabulary(student.config.vocabulary);
  return TeacherSource{std::move(teacher), compared};
}

generate::GenerationSettings generation_for(const parallel::World& world, const load::ModelSource& source,
                                            generate::GenerationSettings settings) {
  world.run_and_agree([&] {
    settings.fit_to_model(hf::end_tokens(source.files, source.encoder->tokenizer()), source.config.vocabulary);
  });
  return settings;
}

std::vector<std::filesystem::path> inputs_of(const load::ModelSource& source) {
  std::vector<std::filesystem::path> folders{source.folder, source.tokenizer_folder};
  if (!source.adapter_folder.empty()) folders.push_back(source.adapter_folder);
  return folders;
}

std::vector<std::filesystem::path> files_named_by(const JobSettings& settings) {
  std::vector<std::filesystem::path> files;
  for (const auto* sources : {&settings.data.training, &settings.data.held_out}) {
    for (const data::DataSource& source : *sources) {
      for (const data::SlicedFiles& slice : slices_if_any(source))
        files.insert(files.end(), slice.files.begin(), slice.files.end());
    }
  }
  if (is_here(settings.model.chat_template)) files.push_back(settings.model.chat_template);
  if (settings.online && is_here(settings.online->rewards.model_chat_template))
    files.push_back(settings.online->rewards.model_chat_template);
  return files;
}

}  // namespace preftune::job
