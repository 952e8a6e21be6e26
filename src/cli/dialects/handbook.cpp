// The keys of the alignment handbook, and of SimPO's scripts, which began as a copy of it.
#include <fmt/format.h>

#include <array>
#include <filesystem>

#include "base/home_folder.h"
#include "base/paths.h"
#include "cli/dialects/draft.h"
#include "cli/dialects/sources.h"

namespace preftune::cli {
namespace {

// The handbook sorts splits by their names.
void set_splits(Draft& draft, const Entry& entry) {
  std::string training;
  std::string held_out;
  for (const YamlValue& item : entry.as_list()) {
    for (const std::string& split : split_words(item.text)) {
      const bool trains = split.find("train") != std::string::npos;
      if (!trains && split.find("test") == std::string::npos && split.find("val") == std::string::npos)
        entry.refuse(fmt::format("but \"{}\" is named neither as a train nor as a test split.", split));
      std::string& joined = trains ? training : held_out;
      joined += (joined.empty() ? "" : "+") + split;
    }
  }
  if (!training.empty()) draft.set(entry, "dataset_train_split", training);
  if (!held_out.empty()) draft.set(entry, "dataset_test_split", held_out);
}

// The handbook's scripts go on from the last checkpoint whatever overwrite_output_dir says, and its recipes set that
// key only so that transformers accepts the folder. As a flag, it still asks for a new run.
void resume_as_its_scripts_do(Draft& draft, const Entry& entry) {
  if (draft.command() != kTrain || entry.is_flag) return;
  if (draft.by_flag("overwrite_output_dir") && draft.changes("overwrite_output_dir")) return;
  if (!draft.drop("overwrite_output_dir").empty())
    draft.note("overwrite_output_dir resumes, as in the alignment handbook. To start again, give it as a flag");
  draft.set(entry, "resume_from_checkpoint", "auto", Force::kDefault);
}

void set_mixer(Draft& draft, const Entry& entry) {
  resume_as_its_scripts_do(draft, entry);
  const YamlValue mixer = entry.tree();
  if (!mixer.is_map()) entry.refuse("but must give each data set's name and the fraction of it to use.");
  const std::vector<YamlValue> configs = draft.entry("dataset_configs").as_list();
  if (!configs.empty() && configs.size() != mixer.items.size())
    draft.entry("dataset_configs").refuse("but needs one name for each entry of dataset_mixer.");
  const Entry& splits = draft.entry("dataset_splits");
  set_splits(draft, splits);
  const bool tests = draft.has("dataset_test_split") || (splits.is_empty() && !draft.entry("do_eval").is_off());

  YamlValue training{.kind = YamlValue::Kind::kList};
  YamlValue held_out = training;
  for (size_t i = 0; i < mixer.items.size(); ++i) {
    YamlValue source;
    source.put("path", YamlValue::scalar(mixer.items[i].key));
    if (!configs.empty()) source.put("config", configs[i]);
    if (tests && !is_plain_file(expand_home(mixer.items[i].key))) held_out.items.push_back(source);
    const Entry fraction = entry.part(mixer.items[i]);
    if (fraction.is_scalar() && fraction.is_any_of("0")) continue;
    source.put("weight", YamlValue::scalar(fmt::format("{}", fraction.positive_number())));
    training.items.push_back(source);
  }
  draft.set(entry, "chat_template", "tokenizer_default_fallback_zephyr", Force::kDefault);
  draft.set(entry, "datasets", training, Force::kStated);
  draft.set(entry, "eval_datasets", held_out, Force::kImplied);
}

void set_mixture(Draft& draft, const Entry& entry) {
  resume_as_its_scripts_do(draft, entry);
  const YamlValue mixture = entry.tree();
  if (mixture["datasets"].is_empty()) entry.refuse("but must hold a list named datasets.");
  for (const YamlValue& item : mixture.items) {
    if (item.key == "datasets") {
      set_training_sources(draft, entry.part(item));
    } else if (item.key == "test_split_size") {
      draft.set(entry.part(item), "eval_fraction", item, Force::kImplied);
    } else if (item.key == "seed") {
      draft.list_as_unused("dataset_mixture.seed");
    } else {
      entry.part(item).refuse("but dataset_mixture takes only datasets, test_split_size and seed.");
    }
  }
}

void set_margin(Draft& draft, const Entry& entry) {
  const double ratio = entry.is_any_of("0") ? 0 : entry.positive_number();
  draft.set(entry, "simpo_gamma", fmt::format("{:.12g}", ratio * draft.number("beta")));
}

void check_configs(Draft& draft, const Entry& entry) {
  if (draft.entry("dataset_mixer").is_empty()) draft.list_as_unused(entry.key);
}

// clang-format off
constexpr auto kSpellings = std::to_array<Spelling>({{"text_column", "dataset_text_field"}});

constexpr auto kRewrites = std::to_array<Rewrite>({
    {"dataset_mixer", set_mixer, "`datasets`, each with its `weight`. Their test splits are the eval set, whole, if a "
     "test split is named, or if `do_eval` is true and `dataset_splits` is unset. A model "
     "with no chat template gets `zephyr`. The run resumes, even with `overwrite_output_dir` in the recipe"},
    {"dataset_splits", set_splits, "`dataset_train_split` and `dataset_test_split`, by the splits' names"},
    {"dataset_configs", check_configs, "The `config` of each entry of `dataset_mixer`"},
    {"dataset_mixture", set_mixture, "`datasets`, and `test_split_size` as `eval_fraction`. The run resumes likewise"},
});

constexpr auto kLacking = std::to_array<Lacking>({
    {"auto_insert_empty_system_msg", "the insertion of empty system messages (a chat_template can write one)"},
});

constexpr auto kSimpoSpellings = std::to_array<Spelling>({{"sft_weight", "cpo_alpha"}});

constexpr auto kSimpoValues = std::to_array<ValueMap>({{"loss_type", "sigmoid simpo", "loss_type=simpo"}});

constexpr auto kSimpoRewrites = std::to_array<Rewrite>({
    {"gamma_beta_ratio", set_margin, "`simpo_gamma` is this times `beta`"},
});

constexpr auto kSimpoLacking = std::to_array<Lacking>({{"loss_type", "SimPO's hinge loss"}});
// clang-format on

}  // namespace

Dialect handbook_dialect() {
  return {.name = "the alignment handbook",
          .spellings = kSpellings,
          .rewrites = kRewrites,
          .lacking = kLacking,
          .unused = "base_model_revision model_code_revision preprocessing_num_workers use_flash_attention_2"};
}

Dialect simpo_dialect() {
  return {.name = "SimPO",
          .markers = "gamma_beta_ratio",
          .defaults = "objective=cpo loss_type=simpo cpo_alpha=0 beta=2",
          .spellings = kSimpoSpellings,
          .values = kSimpoValues,
          .rewrites = kSimpoRewrites,
          .lacking = kSimpoLacking};
}

}  // namespace preftune::cli
