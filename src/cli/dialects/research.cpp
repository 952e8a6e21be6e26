// The keys of two research projects: the scripts of ORPO's paper (xfactlab/orpo), and Open-Assistant's reward trainer.
#include <array>

#include "cli/dialects/draft.h"
#include "cli/dialects/sources.h"

namespace preftune::cli {
namespace {

// An entry is a short name, or a map from one to its settings.
void set_named_sources(Draft& draft, const Entry& entry) {
  static const std::map<std::string, std::string> hub_names{{"webgpt", "openai/webgpt_comparisons"},
                                                            {"anthropic_rlhf", "Anthropic/hh-rlhf"}};
  Entry sources = entry.part(entry.tree());
  sources.key = entry.key;
  for (YamlValue& item : sources.items) {
    if (!item.is_scalar() && (item.items.size() != 1 || !item["path"].is_null())) continue;
    const YamlValue named = item.is_scalar() ? YamlValue{.key = item.text} : item.items.front();
    item.items.clear();
    item.put("path", YamlValue::scalar(hub_names.contains(named.key) ? hub_names.at(named.key) : named.key));
    for (const YamlValue& setting : named.items) {
      if (setting.key == "val_split") {
        draft.set(entry.part(setting), "eval_fraction", setting, Force::kImplied);
      } else if (setting.key == "max_val_set") {
        draft.list_as_unused(setting.key);
      } else if (setting.key == "input_file_path" || setting.key == "fraction") {
        item.put(setting.key == "fraction" ? "weight" : "path", setting);
      } else {
        item.put(setting.key, setting);
      }
    }
  }
  set_training_sources(draft, sources);
}

// clang-format off
constexpr auto kOrpoSpellings = std::to_array<Spelling>({
    {"data_name", "dataset_name"},
    {"prompt_max_length", "max_prompt_length"},
    {"response_max_length", "max_length"},
    {"lr", "learning_rate"},
    {"alpha", "beta"},
    {"enable_lora", "use_peft"},
    {"lora_rank", "lora_r"},
    {"save_dir", "output_dir"},
});

constexpr auto kOrpoLacking = std::to_array<Lacking>({
    {"disable_prompt_loss", "a choice of the tokens in ORPO's likelihood"},
});

constexpr auto kAssistantSpellings = std::to_array<Spelling>({{"rng_seed", "seed"}});

constexpr auto kAssistantValues = std::to_array<ValueMap>({
    {"is_reward_model", "true", "objective=reward"},
    {"is_reward_model", "false", "objective=sft"},
});

constexpr auto kAssistantRewrites = std::to_array<Rewrite>({
    {"datasets", set_named_sources, "`datasets`, where `webgpt` and `anthropic_rlhf` name hub data sets. `val_split` "
     "is `eval_fraction`"},
});

constexpr auto kAssistantLacking = std::to_array<Lacking>({
    {"pooling", "scores from other than the last token", "last"},
    {"loss_fn", "this loss", "rmloss crossentropyloss"},
    {"quantization", "this kind of quantized training"},
    {"seq2seqmodel", "encoder-decoder models"},
    {"freeze_layer", "frozen layers"},
    {"residual_dropout_lima", "dropout that rises with the layer"},
    {"per_digit_tokens", "a token for each digit"},
    {"use_system_tag system_add_length", "system tags made of a message's properties"},
    {"datasets_extra", "a second list of data sets (add them to datasets)"},
});
// clang-format on

}  // namespace

Dialect orpo_paper_dialect() {
  return {.name = "xfactlab/orpo",
          .markers = "prompt_max_length response_max_length",
          .defaults =
              "objective=orpo beta=1 learning_rate=2e-5 lr_scheduler_type=cosine warmup_steps=5000 "
              "num_train_epochs=10 per_device_train_batch_size=2 max_prompt_length=256 lora_r=64 lora_alpha=16 "
              "chat_template=tokenizer_default_fallback_zephyr dataset_as_messages=true",
          .spellings = kOrpoSpellings,
          .lacking = kOrpoLacking,
          .unused = "flash_attention_2 num_proc"};
}

Dialect open_assistant_dialect() {
  return {.name = "Open-Assistant",
          .markers = "is_reward_model",
          .spellings = kAssistantSpellings,
          .values = kAssistantValues,
          .rewrites = kAssistantRewrites,
          .lacking = kAssistantLacking,
          .unused =
              "eval_size fuse_gelu log_dir log_wandb metrics sort_by_length system_property_dropout "
              "use_custom_sampler use_flash_attention verbose"};
}

}  // namespace preftune::cli
