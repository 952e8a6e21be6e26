#include "cli/dialects/implied_objective.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

#include "base/ascii.h"
#include "objectives/catalogue.h"

namespace preftune::cli {
namespace {

using Names = std::vector<std::string>;

// Keys that we do not use, but that only some of TRL's trainers have.
constexpr std::pair<std::string_view, std::string_view> kTellingKeys[] = {
    {"rpo_alpha reference_free ld_alpha use_weighting f_divergence_type", "dpo"},
    {"precompute_ref_log_probs", "dpo kto"},
    {"packing eval_packing packing_strategy dataset_kwargs max_seq_length", "sft"},
    {"use_vllm vllm_* log_completions", "grpo rloo distill"},
    {"reward_funcs", "grpo rloo"},
    {"sft_model_path local_rollout_forward_batch_size num_sample_generations", "ppo"},
};

bool has_loss(const std::string& objective, const YamlValue& types) {
  return std::ranges::all_of(list_items(types), [&](const std::string& name) {
    return std::ranges::count(objectives::objective_kind(objective).loss_types, lower_case(name),
                              &objectives::LossType::name) > 0;
  });
}

bool takes(const std::string& objective, const Option& option, const YamlValue& value) {
  if (option.name == "loss_type") return has_loss(objective, value);
  // Earlier versions of TRL have this key for pairs too.
  return option.name == "max_completion_length" || is_used_by(option, objective);
}

// Those of `candidates` that are words of `name`.
Names named_in(std::string name, const Names& candidates) {
  std::ranges::replace_if(name, [](unsigned char letter) { return std::isalnum(letter) == 0; }, ' ');
  const Names words = split_words(lower_case(name));
  Names named = candidates;
  std::erase_if(named, [&](const std::string& objective) {
    return std::ranges::count(words, objective) == 0 && (objective != "reward" || std::ranges::count(words, "rm") == 0);
  });
  return named;
}

// The objective, and what names it.
std::optional<std::pair<std::string, std::string>> by_name(const std::filesystem::path& file, const YamlValue& recipe,
                                                           const Names& candidates) {
  std::vector<std::pair<std::string, std::string>> names{{file.stem(), "the recipe's name"}};
  for (const char* key : {"output_dir", "hub_model_id", "run_name"}) {
    const std::filesystem::path path = recipe[key].text;
    names.emplace_back((path.has_filename() ? path : path.parent_path()).filename(), key);
  }
  if (const std::string folder = file.parent_path().filename(); std::ranges::count(candidates, folder) > 0)
    names.emplace_back(folder, "the recipe's folder");
  std::optional<std::pair<std::string, std::string>> found;
  for (const auto& [name, what] : names) {
    for (const std::string& objective : named_in(name, candidates)) {
      if (found && found->first != objective) return std::nullopt;
      if (!found) found = {objective, fmt::format("{}, {}", what, name)};
    }
  }
  return found;
}

}  // namespace

void infer_objective(Draft& draft, const std::filesystem::path& file, const YamlValue& recipe, const Dialect* marked) {
  if (draft.has("objective")) {
    const auto& [value, source, force] = draft.settings().at("objective");
    if (force == Force::kDefault)
      draft.note(fmt::format("objective {}, as the keys are those of {}", value.text, marked->name));
    if (force == Force::kImplied)
      draft.note(fmt::format("objective {}, from {}: {}", value.text, source.key, source.text));
    return;
  }
  Names candidates = split_words(option_named("objective", draft.command())->words);
  if (!draft.has("teacher_model_name_or_path")) std::erase(candidates, "distill");
  std::string reason;
  const auto keep = [&](const Entry& source, const auto& fits) {
    if (std::erase_if(candidates, [&](const std::string& objective) { return !fits(objective); }) > 0)
      reason += (reason.empty() ? "" : ", ") + source.key;
  };
  for (const auto& setting : draft.settings()) {
    if (!draft.has(setting.first)) continue;
    const Option& option = *option_named(setting.first, draft.command());
    keep(setting.second.source, [&](const std::string& name) { return takes(name, option, setting.second.value); });
  }
  for (const auto& telling : kTellingKeys) {
    for (const Entry& entry : draft.entries()) {
      if (is_listed(telling.first, entry.key))
        keep(entry, [&](const std::string& name) { return is_listed(telling.second, name); });
    }
  }
  // RLOO has few keys that GRPO lacks. A recipe that fits both is GRPO's, the commoner, unless it is named for RLOO.
  if (std::ranges::count(candidates, "grpo") > 0) {
    const auto named = by_name(file, recipe, candidates);
    if (!named || named->first != "rloo") std::erase(candidates, "rloo");
  }
  const std::optional<std::pair<std::string, std::string>> found =
      candidates.size() == 1 ? std::pair(candidates.front(), "the keys " + reason) : by_name(file, recipe, candidates);
  if (!found) return;
  draft.set({}, "objective", found->first);
  draft.note(fmt::format("objective {}, inferred from {}. --objective sets another", found->first, found->second));
}

}  // namespace preftune::cli
