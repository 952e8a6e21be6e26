// The configs of accelerate, FSDP and DeepSpeed: inline, or as files. They say how the model is divided, and a few of
// their keys stand in for the trainer's.
#include <fmt/format.h>

#include <array>
#include <filesystem>

#include "base/ascii.h"
#include "base/home_folder.h"
#include "base/paths.h"
#include "cli/dialects/draft.h"

namespace preftune::cli {
namespace {

using enum Force;

bool names_missing_file(const Entry& entry) { return entry.tree().is_scalar() && !is_here(expand_home(entry.text)); }

YamlValue config_of(const Entry& entry) {
  YamlValue config = entry.tree();
  if (config.is_scalar()) config = read_yaml(expand_home(entry.text));
  if (!config.is_map()) entry.refuse("but must be a map of keys, or name a file that holds one.");
  return config;
}

// The stock files of TRL and axolotl are not here, but their names say what they hold.
void set_by_name(Draft& draft, const Entry& entry) {
  std::string name = lower_case(std::filesystem::path(entry.text).stem().string());
  std::erase_if(name, [](char letter) { return letter == '_' || letter == '-'; });
  const auto holds = [&](const std::string& part) { return name.find(part) != std::string::npos; };
  std::string stage = holds("fsdp") ? "3" : name == "multigpu" || name == "singlegpu" || name == "ddp" ? "0" : "";
  for (const std::string digit : {"1", "2", "3"}) {
    if (holds("zero" + digit) || holds("stage" + digit) || holds("dsz" + digit)) stage = digit;
  }
  if (draft.by_flag("zero_stage")) return draft.list_as_unused(entry.key);
  if (stage.empty()) entry.refuse("but there is no such file. Check the path, or give --zero_stage in its place.");
  draft.set(entry, "zero_stage", stage);
  if (holds("offload")) draft.set(entry, "offload_optimizer", "true");
  draft.note(fmt::format("there is no file {}, so zero_stage {} is taken from its name", entry.text, stage));
}

// "auto" leaves the value to the trainer.
void hint(Draft& draft, const Entry& value, std::string_view option) {
  if (!value.is_any_of("auto")) draft.set(value, option, value, kHint);
}

void set_deepspeed_optimiser(Draft& draft, const Entry& config) {
  const auto at = [&](const YamlValue& value) { return config.part(value); };
  if (const Entry type = at(config["optimizer"]["type"]); !type.is_any_of("adam adamw"))
    type.refuse_feature("DeepSpeed's optimizers other than AdamW");
  const YamlValue& adam = config["optimizer"]["params"];
  hint(draft, at(adam["lr"]), "learning_rate");
  hint(draft, at(adam["eps"]), "adam_epsilon");
  hint(draft, at(adam["weight_decay"]), "weight_decay");
  for (size_t i = 0; i < adam["betas"].items.size() && i < 2; ++i)
    hint(draft, at(adam["betas"].items[i]), i == 0 ? "adam_beta1" : "adam_beta2");
  hint(draft, at(config["gradient_clipping"]), "max_grad_norm");

  const Entry schedule = at(config["scheduler"]["type"]);
  if (schedule.is_empty()) return;
  static const std::map<std::string, std::string> schedules{
      {"warmuplr", "constant_with_warmup"}, {"warmupdecaylr", "linear"}, {"warmupcosinelr", "cosine"}};
  if (!schedules.contains(schedule.word())) schedule.refuse_feature("this schedule of DeepSpeed's");
  draft.set(schedule, "lr_scheduler_type", schedules.at(schedule.word()), kOverriding);
  hint(draft, at(config["scheduler"]["params"]["warmup_num_steps"]), "warmup_steps");
  hint(draft, at(config["scheduler"]["params"]["warmup_max_lr"]), "learning_rate");
  draft.note(fmt::format("DeepSpeed's scheduler {} takes the place of the recipe's", schedule.text));
}

// Takes DeepSpeed's own layout, and accelerate's summary of it.
void set_deepspeed(Draft& draft, const Entry& entry) {
  if (entry.is_off() || entry.word() == "true") return;
  if (const Entry& used = draft.entry("deepspeed"); used.is_scalar() && used.is_off())
    return draft.list_as_unused(entry.key);
  if (names_missing_file(entry)) return set_by_name(draft, entry);
  const Entry config = entry.part(config_of(entry));
  const auto at = [&](const YamlValue& value) { return entry.part(value); };
  if (const Entry file = at(config["deepspeed_config_file"]); !file.is_empty()) {
    if (entry.key == file.key) file.refuse("but this is already the file that accelerate's config names.");
    return set_deepspeed(draft, file);
  }
  const YamlValue& zero = config["zero_optimization"];
  for (const Entry& stage : {at(zero["stage"]), at(config["zero_stage"])}) {
    if (!stage.is_empty()) draft.set(stage, "zero_stage", stage, kImplied);
  }
  for (const Entry& device :
       {at(zero["offload_optimizer"]["device"]), at(zero["cpu_offload"]), at(config["offload_optimizer_device"])}) {
    if (!device.is_off()) draft.set(device, "offload_optimizer", "true");
  }
  if (!at(zero["offload_param"]["device"]).is_off() || !at(config["offload_param_device"]).is_off())
    draft.list_as_unused("offload_param");
  if (const Entry group = at(zero["zero_hpz_partition_size"]); !group.is_any_of("0 1"))
    hint(draft, group, "zero_group_size");
  for (const char* type : {"bf16", "fp16"}) {
    if (const Entry enabled = at(config[type]["enabled"]); enabled.word() == "true")
      draft.set(enabled, "precision", type, kHint);
  }
  hint(draft, at(config["gradient_accumulation_steps"]), "gradient_accumulation_steps");
  hint(draft, at(config["train_micro_batch_size_per_gpu"]), "per_device_train_batch_size");
  hint(draft, at(config["train_batch_size"]), "global_batch_size");
  set_deepspeed_optimiser(draft, config);
}

// accelerate also numbers the strategies.
void set_fsdp_words(Draft& draft, const Entry& entry) {
  if (entry.is_off()) return;
  for (const YamlValue& item : entry.as_list()) {
    for (const std::string& word : split_words(entry.part(item).word())) {
      if (is_listed("full_shard hybrid_shard true 1 4", word)) {
        draft.set(entry, "zero_stage", "3");
      } else if (is_listed("shard_grad_op hybrid_shard_zero2 _hybrid_shard_zero2 2 5", word)) {
        draft.set(entry, "zero_stage", "2");
      } else if (is_listed("no_shard 3", word)) {
        draft.set(entry, "zero_stage", "0");
      } else if (word == "offload") {
        draft.set(entry, "offload_optimizer", "true");
      } else if (word != "auto_wrap") {
        entry.refuse("but takes full_shard, hybrid_shard, shard_grad_op, no_shard, offload and auto_wrap.");
      }
    }
  }
}

void set_fsdp_config(Draft& draft, const Entry& entry) {
  if (entry.is_off()) return;
  if (names_missing_file(entry)) return set_by_name(draft, entry);
  draft.set(entry, "zero_stage", "3", kHint);
  for (const YamlValue config = config_of(entry); const YamlValue& item : config.items) {
    const Entry setting = entry.part(item);
    const std::string key = item.key.starts_with("fsdp_") ? item.key.substr(5) : item.key;
    if (key == "reshard_after_forward" && setting.word() == "false") {
      draft.set(setting, "zero_stage", "2");
    } else if (key == "sharding_strategy" || key == "reshard_after_forward") {
      set_fsdp_words(draft, setting);
    } else if ((key == "offload_params" || key == "cpu_offload") && !setting.is_off()) {
      draft.set(setting, "offload_optimizer", "true");
    } else if (key == "activation_checkpointing" && !setting.is_off()) {
      draft.set(setting, "recompute", "full");
    }
  }
}

void set_mixed_precision(Draft& draft, const Entry& entry) {
  if (!entry.is_off()) hint(draft, entry, "precision");
}

void set_accelerate_config(Draft& draft, const Entry& entry) {
  if (names_missing_file(entry)) return set_by_name(draft, entry);
  const YamlValue config = config_of(entry);
  set_deepspeed(draft, entry.part(config["deepspeed_config"]));
  set_fsdp_config(draft, entry.part(config["fsdp_config"]));
  set_mixed_precision(draft, entry.part(config["mixed_precision"]));
  if (const Entry type = entry.part(config["distributed_type"]); !type.is_empty())
    draft.set(type, "zero_stage", type.word() == "fsdp" ? "3" : type.word() == "deepspeed" ? "2" : "0", kDefault);
}

// clang-format off
constexpr auto kValues = std::to_array<ValueMap>({
    {"distributed_type", "fsdp", "zero_stage=3", kDefault},
    {"distributed_type", "deepspeed multi_gpu multi_cpu false", ""},
});

constexpr auto kRewrites = std::to_array<Rewrite>({
    {"accelerate_config config_file", set_accelerate_config,
     "accelerate's file: its `distributed_type`, `deepspeed_config`, `fsdp_config` and `mixed_precision`. The name of "
     "one of TRL's sets only `zero_stage`"},
    {"deepspeed deepspeed_config", set_deepspeed,
     "`zero_stage`, `zero_group_size` and `offload_optimizer`; the precision, batch and optimizer where the recipe is "
     "silent, though the precision overrides `torch_dtype`, `bf16: false` and an earlier `mixed_precision`, and "
     "`train_batch_size` yields only to `global_batch_size`; the scheduler's type, and its "
     "`warmup_num_steps` and `warmup_max_lr` where the recipe is silent"},
    {"fsdp", set_fsdp_words, "`zero_stage` 3 for `full_shard`, 2 for `shard_grad_op`; `offload_optimizer` for `offload`"},
    {"fsdp_config", set_fsdp_config,
     "`zero_stage` 3, or as its `sharding_strategy` or `reshard_after_forward` says; `offload_optimizer` for "
     "`offload_params` or `cpu_offload`; `recompute: full` for `activation_checkpointing`"},
    {"mixed_precision", set_mixed_precision,
     "`precision`, unless that is set, `bf16` or `fp16` is true, or a later `deepspeed` sets it. `no` changes nothing"},
});
// clang-format on

}  // namespace

Dialect launcher_dialect() {
  return {.name = "accelerate, FSDP and DeepSpeed",
          .values = kValues,
          .rewrites = kRewrites,
          .unused =
              "compute_environment downcast_bf16 dynamo_config enable_cpu_affinity fsdp_final_state_dict_type "
              "fsdp_min_num_params fsdp_transformer_layer_cls_to_wrap fsdp_version gpu_ids machine_rank "
              "main_process_ip main_process_port main_training_function num_machines num_processes rdzv_backend "
              "same_network"};
}

}  // namespace preftune::cli
