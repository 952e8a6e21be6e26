#include "output/identify.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <sstream>

#include "base/paths.h"
#include "hf/fingerprint.h"
#include "hf/model_record.h"
#include "hf/special_tokens.h"
#include "io/digest.h"
#include "output/reward_scripts.h"
#include "output/run_record.h"

namespace preftune::output {
namespace {

std::string shape_of(const hf::AdapterConfig& adapter) {
  const auto sorted = [](std::vector<std::string> names) {
    std::ranges::sort(names);
    return fmt::to_string(fmt::join(names, " "));
  };
  return fmt::format("rank {}, scale {:g}, targets [{}], saved [{}]", adapter.rank, adapter.scale(),
                     sorted(adapter.target_modules), sorted(adapter.modules_to_save));
}

// The rows need not show all of it, but the written model has it, and so has any text that is sampled or scored.
std::string tokenizer_fingerprint(const load::ModelSource& source) {
  const text::ChatTemplate* chat_template = source.encoder->chat_template();
  return io::sha256(fmt::format("{}\n{}\n{}", hf::end_tokens(source.files, source.encoder->tokenizer()),
                                source.files.at(hf::kTokenizerFile),
                                chat_template != nullptr ? chat_template->all_sources() : ""));
}

template <class T>
T* pointer_to(std::optional<T>& value) {
  return value ? &*value : nullptr;
}

// The first release's notes for PPO and GRPO.
Notes first_release_rounds(const job::JobSettings& settings) {
  if (!settings.online) return {};
  const job::OnlineSettings& online = *settings.online;
  const generate::SamplingSettings& sampling = online.generation.sampling;
  const auto text = [](const auto& value) { return fmt::format("{}", value); };
  return {{"seed", text(settings.model.seed)},
          {"max_completion_length", text(online.generation.max_new_tokens)},
          {"min_new_tokens", text(online.generation.min_new_tokens)},
          {"stop_token", fmt::format("{} [{}]", online.generation.ends_with_model ? "eos" : "none",
                                     fmt::join(online.generation.end_tokens, " "))},
          {"do_sample", text(!sampling.greedy)},
          {"temperature", text(sampling.temperature)},
          {"top_k", text(sampling.top_k)},
          {"top_p", text(sampling.top_p)},
          {"reward_weights", fmt::format("{} {}", online.rewards.model_weight, online.rewards.program_weight)},
          {"num_generations", text(online.group)},
          {"num_iterations", text(online.updates.epochs)},
          {"num_ppo_epochs", text(online.updates.epochs)},
          {"num_mini_batches", text(online.updates.mini_batches)},
          {"mini_batch_size", online.updates.mini_batch_size ? text(*online.updates.mini_batch_size) : ""}};
}

// A recipe has a `key: value` line for each option, with lists in brackets and some words in quotes.
void add_recipe(hf::RunIdentity& identity, const std::string& recipe, const job::RunSettings& settings) {
  std::istringstream lines(recipe);
  for (std::string line; std::getline(lines, line);) {
    const size_t colon = line.find(": ");
    const std::string name = line.substr(0, colon);
    if (colon == std::string::npos || !settings.decisive.contains(name) || name == "reward_command") continue;
    std::string value = line.substr(colon + 2);
    std::erase_if(value, [](char letter) { return std::string_view("[],\"'").find(letter) != std::string::npos; });
    identity.entries[name] = job::canonical_setting(value);
  }
}

std::string code_fingerprint(const job::EnvironmentSettings& environment, const std::string& python) {
  std::vector<std::string> paths = environment.tools;
  paths.push_back(environment.factory);
  return scripts_fingerprint(environment.command) + modules_fingerprint(paths, python);
}

}  // namespace

void add_model(const parallel::World& world, hf::RunIdentity& identity, const std::string& role,
               load::ModelSource* source) {
  identity.entries[role] = source != nullptr ? source->fingerprint(world) : "";
  if (source == nullptr) return;
  identity.entries[role + hf::kConfigOf] = hf::canonical_config(source->stored_config);
  identity.entries[role + hf::kQuantizationOf] = source->quantization();
  std::string adapter;
  world.on_first_rank([&] {
    if (hf::AdapterFolder* loaded = source->loaded_adapter.get())
      adapter = io::sha256(fmt::format("{:g} ", loaded->config().scale()) +
                           hf::fingerprint_of_tensors(*loaded, loaded->tensors()));
  });
  identity.entries[role + hf::kAdapterOf] = world.all().broadcast_text(adapter);
}

hf::RunIdentity identify(const parallel::World& world, const OpenedJob& job) {
  const parallel::World::Phase phase(world, "reading the models for their fingerprints", "loading");
  const job::TrainSettings& settings = job.settings;
  hf::RunIdentity identity{settings.run.decisive};
  auto& entries = identity.entries;
  entries[kStepsEntry] = std::to_string(job.total_steps);
  entries[kPrecisionEntry] = name_of(job.precision);
  entries[kBatchSizeEntry] = std::to_string(job.batch_size);
  entries[kPackingEntry] =
      settings.job.packing ? fmt::format("to max_length {}", settings.job.data.limits.row) : "false";
  if (identity.has(kKlCorrectionEntry))
    entries[kKlCorrectionEntry] = fmt::to_string(job.objective.grpo.use_bias_correction_kl);
  if (const spec::ModelSpec& model = job.models.policy.config; model.has_experts())
    entries[kRouterLossEntry] = fmt::to_string(model.router_aux_loss_coef);
  if (!settings.global_batch_size) {
    entries[kBatchFactorsEntry] =
        std::to_string(settings.job.rows_per_micro_batch * settings.gradient_accumulation_steps);
  }
  const data::StoredRows& training = job.rows.training;
  entries["dataset"] = training.summary().fingerprint;
  if (training.mismatched) entries["dataset.mismatched"] = training.mismatched->summary().fingerprint;
  entries[kHeldOutEntry] = job.rows.held_out ? job.rows.held_out->summary().fingerprint : "";
  entries["adapter"] = job.models.policy.adapter ? shape_of(*job.models.policy.adapter) : "";
  if (job.models.policy.tuning.lora)
    entries["lora_dropout"] = fmt::format("{}", job.models.policy.tuning.lora->dropout);
  if (settings.job.online) {
    const job::RewardFunctionSettings& functions = settings.job.online->rewards.functions;
    std::string scripts;
    world.on_first_rank([&] { scripts = scripts_fingerprint(settings.job.online->rewards.program.command); });
    entries[kRewardScriptEntry] = world.all().broadcast_text(scripts);
    world.on_first_rank([&] { scripts = modules_fingerprint(functions.paths, functions.python); });
    entries[kRewardModulesEntry] = world.all().broadcast_text(scripts);
    world.on_first_rank([&] { scripts = code_fingerprint(settings.job.online->environment, functions.python); });
    entries[kEnvironmentCodeEntry] = world.all().broadcast_text(scripts);
    if (entries.erase("steps_per_generation") > 0)
      entries[kGenerationUpdatesEntry] = std::to_string(settings.job.online->updates.mini_batches);
  }
  add_model(world, identity, hf::kBaseModel, &job.models.policy);
  add_model(world, identity, hf::kReferenceModel, pointer_to(job.models.reference));
  add_model(world, identity, hf::kRewardModel, pointer_to(job.models.reward_model));
  if (job.models.teacher) add_model(world, identity, hf::kTeacherModel, &job.models.teacher->source);
  world.run_and_agree([&] {
    entries["tokenizer"] = tokenizer_fingerprint(job.models.policy);
    if (job.models.reward_model) entries["reward_model.tokenizer"] = tokenizer_fingerprint(*job.models.reward_model);
  });
  return identity;
}

IdentityPair pair_with(const checkpoint::Checkpoint& checkpoint, const std::string& recipe, const OpenedJob& job,
                       hf::RunIdentity now) {
  const Notes& notes = checkpoint.state().notes;
  hf::RunIdentity then = hf::RunIdentity::of_notes(notes);
  // What a checkpoint does not mention was off.
  then.entries.try_emplace(kPackingEntry, "false");
  then.entries.try_emplace("filter_groups", "false");
  then.entries.try_emplace("reward_funcs", "");
  then.entries.try_emplace("min_p", "0");
  then.entries.try_emplace(kGenerationUpdatesEntry, "1");
  if (job.objective.beta > 0) then.entries.try_emplace(kKlCorrectionEntry, "false");
  if (then.has("objective")) return {std::move(then), std::move(now)};

  const job::TrainSettings& settings = job.settings;
  add_recipe(then, recipe, settings.run);
  constexpr std::string_view kLossPrefix = "loss.";
  for (const auto& [name, value] : notes) {
    if (name.starts_with(kLossPrefix)) then.entries[name.substr(kLossPrefix.size())] = value;
  }
  Notes own_forms = first_release_rounds(settings.job);
  own_forms["row_order"] =
      settings.shuffle ? fmt::format("shuffle with seed {}", settings.job.model.seed) : "no shuffle";
  for (const auto& [name, value] : own_forms) {
    if (!notes.contains(name)) continue;
    then.entries[name] = notes.at(name);
    now.entries[name] = value;
  }
  for (const char* name : {"objective", "dataset", "adapter", kBatchSizeEntry})
    then.entries[name] = required_note(checkpoint, name);
  for (const auto& [role, source] : {std::pair{hf::kBaseModel, &job.models.policy},
                                     {hf::kReferenceModel, pointer_to(job.models.reference)},
                                     {hf::kRewardModel, pointer_to(job.models.reward_model)}}) {
    now.entries[std::string(role) + hf::kSampleOf] = source != nullptr ? source->weights->sample_fingerprint() : "";
  }
  // It kept config.json as the tuned model has it, and not as the base does.
  const std::string config = std::string(hf::kBaseModel) + hf::kConfigOf;
  if (const hf::ModelFiles& files = checkpoint.state().model_files; files.contains(hf::kConfigFile)) {
    then.entries[config] = hf::canonical_config(files.at(hf::kConfigFile));
    now.entries[config] = hf::canonical_config(job.models.policy.files.at(hf::kConfigFile));
  }
  return {std::move(then), std::move(now)};
}

bool decides_reference(const std::string& entry) {
  return entry.starts_with(hf::kBaseModel) || entry.starts_with(hf::kReferenceModel) || entry == "adapter";
}

}  // namespace preftune::output
