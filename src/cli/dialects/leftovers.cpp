#include "cli/dialects/leftovers.h"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <limits>

#include "base/home_folder.h"
#include "base/paths.h"
#include "cli/dialects/replaced_data.h"
#include "cli/source_options.h"
#include "hf/adapter.h"
#include "hf/model_record.h"
#include "text/tokenizer.h"

namespace preftune::cli {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kAdapterShape = "lora_r lora_alpha use_rslora lora_target_modules lora_modules_to_save";

void set_aside(Draft& draft, std::string_view options, std::string_view why) {
  if (const std::string keys = draft.drop(options); !keys.empty())
    draft.note(fmt::format("ignoring {}: {}", keys, why));
}

void drop_hint(Draft& draft, const char* weak, const char* strong) {
  const auto is_stated = [&](const char* name) {
    return draft.has(name) && draft.settings().at(name).force > Force::kHint;
  };
  if (is_stated(strong) && !is_stated(weak)) draft.list_as_unused(draft.drop(weak));
}

// Of keys that exclude one another, a flag wins.
void settle_rivals(Draft& draft) {
  const auto is_flagged = [&](std::string_view name) { return draft.by_flag(name) && draft.changes(name); };
  for (const char* rivals : {"precision bnb_4bit_compute_dtype", "min_lr min_lr_rate",
                             "mini_batch_size num_mini_batches", "eval_fraction eval_dataset_name eval_datasets"}) {
    for (const std::string& name : split_words(rivals)) {
      if (is_flagged(name)) set_aside(draft, rivals, fmt::format("a flag sets {}", name));
    }
  }
  if (is_flagged("eval_fraction")) set_aside(draft, "dataset_test_split", "a flag sets eval_fraction");
  if (is_flagged("dataset_test_split")) set_aside(draft, "eval_fraction", "a flag sets dataset_test_split");

  drop_hint(draft, "warmup_ratio", "warmup_steps");
  drop_hint(draft, "warmup_steps", "warmup_ratio");
  // The floor that a schedule's name brings gives way to the user's.
  if (draft.has("min_lr_rate") && draft.has("min_lr") && draft.settings().at("min_lr").force == Force::kImplied)
    draft.replace("min_lr", {});
  if (draft.by_flag("max_length") && draft.by_recipe("max_prompt_length") &&
      parse_number(draft.value("max_prompt_length").text) >=
          parse_number(draft.value("max_length").text).value_or(std::numeric_limits<double>::infinity())) {
    set_aside(draft, "max_prompt_length", "it would fill the max_length of the flag");
  }
}

void drop_unknown_tokens(Draft& draft, const fs::path& folder) {
  if (!draft.by_recipe("special_tokens") || !is_here(folder / "tokenizer.json")) return;
  const text::Tokenizer tokenizer(folder);
  YamlValue tokens = draft.value("special_tokens");
  std::erase_if(tokens.items, [&](const YamlValue& token) {
    if (!token.is_scalar() || tokenizer.id_of(token.text)) return false;
    draft.note(fmt::format("ignoring {} {}: the model of the flag has no such token", token.key, token.text));
    return true;
  });
  draft.replace("special_tokens", tokens);
}

void settle_model(Draft& draft, const WrittenRecipe& recipe) {
  const std::string model = draft.value("model_name_or_path").text;
  if (draft.by_flag("model_name_or_path")) {
    for (const char* key : {"model_name_or_path", "model_name", "base_model", "sft_model_path"}) {
      const std::string written = expand_home(recipe.keys[key].text);
      if (written.empty() || written == model) continue;
      for (const char* name : {"tokenizer_name_or_path", "ref_model_name_or_path"}) {
        if (draft.value(name).text == written) set_aside(draft, name, "it names the model that the flag replaces");
      }
      set_aside(draft, "model_revision", "it is of the model that the flag replaces");
      set_aside(draft, "loss_watchdog_threshold loss_watchdog_patience",
                "the limit suits the model that the flag replaces");
      if (!draft.has("tokenizer_name_or_path")) drop_unknown_tokens(draft, model);
    }
  }
  for (const std::string& folder : {model, draft.value("lora_model_dir").text}) {
    if (!folder.empty() && is_here(fs::path(folder) / hf::kAdapterConfigFile))
      set_aside(draft, kAdapterShape, fmt::format("the adapter in {} has its own shape", folder));
  }
  if (draft.by_flag("reward_command") && !is_here(draft.value("reward_model_path").text))
    set_aside(draft, "reward_model_path", "the flag's reward_command takes its place");
  if (draft.by_flag("reward_command") && draft.by_recipe("reward_funcs"))
    set_aside(draft, "reward_funcs reward_weights python", "the flag's reward_command is the reward");
}

void settle_idle_keys(Draft& draft) {
  const Options options = draft.options();
  if (!options.boolean("use_peft") && !options.given("lora_model_dir") &&
      !is_here(fs::path(options.text("model_name_or_path")) / hf::kAdapterConfigFile)) {
    draft.list_as_unused(draft.drop(fmt::format("{} lora_dropout", kAdapterShape)));
  }
  if (!options.boolean("load_in_4bit"))
    draft.list_as_unused(draft.drop("bnb_4bit_use_double_quant bnb_4bit_compute_dtype"));
}

// Earlier versions of TRL have max_completion_length for pairs. Only DPO reads it for models like ours.
void settle_answer_length(Draft& draft) {
  const std::string objective = draft.value("objective").text;
  if (!draft.has("max_completion_length") || !is_listed("dpo orpo cpo kto", objective)) return;
  const Draft::Setting setting = draft.settings().at("max_completion_length");
  draft.replace("max_completion_length", {});
  if (objective == "dpo") {
    draft.set(setting.source, "max_answer_length", setting.value, Force::kImplied);
  } else {
    draft.list_as_unused(setting.source.key);
  }
}

// TRL's SFT shuffles each epoch anyway, and its shuffle_dataset only adds a shuffle before that.
void settle_shuffling(Draft& draft) {
  if (draft.value("objective").text != "sft" || !draft.has("shuffle")) return;
  if (draft.settings().at("shuffle").source.key != "shuffle_dataset") return;
  draft.replace("shuffle", {});
  draft.list_as_unused("shuffle_dataset");
}

// In TRL's recipes, which name no objective, truncation_mode is of the whole row. Versions that had max_prompt_length
// meant the prompt by it, as we do.
void settle_truncation(Draft& draft, const WrittenRecipe& recipe) {
  if (recipe.is_marked || recipe.keys["objective"].line > 0 || !draft.by_recipe("truncation_mode") ||
      draft.has("max_prompt_length") || !is_listed("sft dpo kto", draft.value("objective").text)) {
    return;
  }
  const Draft::Setting mode = draft.settings().at("truncation_mode");
  if (mode.value.text == "keep_start") draft.replace("truncation_mode", YamlValue::scalar("keep_prompt"));
  if (mode.value.text == "keep_end")
    draft.set(mode.source, "max_prompt_length", YamlValue::scalar("1"), Force::kImplied);
}

// A run's recipe says how the run began. Its result has that in it already.
void settle_evaluated_result(Draft& draft) {
  if (draft.command() != kEval || !draft.by_flag("model_name_or_path")) return;
  const fs::path model = draft.value("model_name_or_path").text;
  if (!hf::ModelRecord::in(model)) return;
  const auto set_aside_if_on = [&](const char* name, std::string_view options) {
    if (draft.by_recipe(name) && draft.changes(name)) set_aside(draft, options, "the flag names a run's result");
  };
  set_aside_if_on("random_init", "random_init");
  set_aside_if_on("lora_model_dir", "lora_model_dir");
  if (!is_here(model / hf::kAdapterConfigFile)) {
    set_aside_if_on("load_in_4bit", "load_in_4bit bnb_4bit_use_double_quant");
    set_aside_if_on("load_in_8bit", "load_in_8bit");
  }
}

void drop_keys_of_other_objectives(Draft& draft, bool even_if_written) {
  const Options options = draft.options();
  std::vector<std::string> idle;
  for (const auto& [name, setting] : draft.settings()) {
    if ((even_if_written || setting.force == Force::kDefault) && !options.applies(options.find(name, "")))
      idle.push_back(name);
  }
  for (const std::string& name : idle) draft.list_as_unused(draft.drop(name));
}

}  // namespace

void settle_leftovers(Draft& draft, const WrittenRecipe& recipe) {
  settle_rivals(draft);
  settle_answer_length(draft);
  settle_shuffling(draft);
  settle_truncation(draft, recipe);
  settle_evaluated_result(draft);
  if (draft.has("logging_dir") && !draft.has("report_to")) {
    draft.replace("logging_dir", {});
    draft.list_as_unused("logging_dir");
  }
  const bool data_is_replaced = settle_data(draft, recipe);
  if (recipe.is_foreign) {
    settle_model(draft, recipe);
    settle_idle_keys(draft);
  }
  drop_hint(draft, "precision", "bnb_4bit_compute_dtype");  // Only now is it known whether the latter is idle.
  drop_keys_of_other_objectives(draft, recipe.is_marked);
  if ((recipe.is_foreign || data_is_replaced) && draft.number("eval_fraction") == 0 &&
      held_out_sources(draft.options()).empty()) {
    set_aside(draft,
              "eval_strategy eval_steps eval_on_start eval_samples load_best_model_at_end metric_for_best_model "
              "greater_is_better early_stopping_patience early_stopping_threshold",
              "there is no eval set, so nothing is evaluated. --eval_dataset_name or --eval_fraction gives one");
  }
}

}  // namespace preftune::cli
