// axolotl's keys. Those that it shares with transformers are in trl.cpp, and those inside `datasets` in sources.cpp.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <filesystem>

#include "base/paths.h"
#include "cli/dialects/draft.h"
#include "cli/dialects/trackers.h"

namespace preftune::cli {
namespace {

using enum Force;

void set_times_per_epoch(Draft& draft, const Entry& entry) {
  if (entry.is_off()) return;
  const std::string what = entry.key.starts_with("eval") ? "eval" : "save";
  const double times = entry.positive_number();
  const double share = 1 / (times * draft.number("num_train_epochs"));
  const bool by_epoch = times == 1 || share >= 1;
  if (draft.has(what + "_steps") && !entry.is_flag) return draft.list_as_unused(entry.key);
  draft.set(entry, what + "_strategy", by_epoch ? "epoch" : "steps");
  if (!by_epoch) draft.set(entry, what + "_steps", fmt::format("{}", share));
}

void target_all_linear(Draft& draft, const Entry& entry) {
  // all-linear leaves these two out, so a list that has them is judged as it stands.
  const bool has_others =
      std::ranges::any_of(list_items(draft.value("lora_target_modules")),
                          [](const std::string& name) { return name == "embed_tokens" || name == "lm_head"; });
  if (!entry.is_off() && !has_others) draft.set(entry, "lora_target_modules", "all-linear", kOverriding);
}

void set_accumulation(Draft& draft, const Entry& entry) {
  if (!draft.entry("gradient_accumulation_steps").is_empty()) return draft.list_as_unused(entry.key);
  const auto steps = static_cast<int64_t>(entry.positive_number() / draft.number("per_device_train_batch_size"));
  draft.set(entry, "gradient_accumulation_steps", std::to_string(steps));
}

void set_packing(Draft& draft, const Entry& entry) {
  draft.set(entry, "packing", entry, kImplied);
  if (!Entry{draft.value("packing")}.is_off() && draft.has("objective") && draft.value("objective").text != "sft")
    entry.refuse("but only the objective sft packs rows. Remove the key.");
}

// There the ranks of a tensor or context group work on the same rows, so they count once in the batch.
void set_shared_batch(Draft& draft, const Entry& entry) {
  if (!entry.is_any_of("0"))
    draft.set(entry, entry.key == "sequence_parallel_degree" ? "context_parallel_size" : entry.key, entry, kStated);
  const auto size = [&](const char* key) {
    return draft.entry(key).is_any_of("auto 0") ? 1 : draft.entry(key).positive_number();
  };
  const double context = std::max(size("context_parallel_size"), size("sequence_parallel_degree"));
  draft.set(entry, "ranks_per_replica", fmt::format("{}", size("tensor_parallel_size") * context));
}

// mistral-common reads a model's tekken.json, so the key says nothing about a model that has none.
void check_mistral_tokenizer(Draft& draft, const Entry& entry) {
  if (entry.is_off()) return;
  const std::filesystem::path model = draft.value("model_name_or_path").text;
  if (!draft.by_flag("model_name_or_path") || draft.has("tokenizer_name_or_path") || !is_here(model) ||
      is_here(model / "tekken.json"))
    entry.refuse_feature("the tokenizers of mistral-common");
  draft.note(fmt::format("ignoring {}: the model of the flag has no tekken.json", entry.key));
}

void check_eval_length(Draft& draft, const Entry& entry) {
  if (!entry.is_off() && entry.positive_number() != draft.number("max_length"))
    entry.refuse_feature("another length for the eval set");
}

void check_plugins(Draft& draft, const Entry& entry) {
  constexpr std::string_view kIdle =
      "axolotl.integrations.liger* axolotl.integrations.cut_cross_entropy* axolotl.integrations.kernels* "
      "axolotl.integrations.swanlab*";
  for (const YamlValue& plugin : entry.as_list()) {
    if (!is_listed(kIdle, plugin.text)) entry.refuse_feature("the plugin " + plugin.text);
  }
  draft.list_as_unused(entry.key);
}

// clang-format off
constexpr auto kSpellings = std::to_array<Spelling>({
    {"base_model", "model_name_or_path"},
    {"revision_of_model", "model_revision"},
    {"tokenizer_config", "tokenizer_name_or_path"},
    {"chat_template_jinja", "chat_template", kOverriding},
    {"sequence_len", "max_length"},
    {"max_prompt_len", "max_prompt_length"},
    {"shuffle_merged_datasets", "shuffle", kHint},
    {"micro_batch_size", "per_device_train_batch_size"},
    {"eval_batch_size", "per_device_eval_batch_size"},
    {"num_epochs", "num_train_epochs"},
    {"optimizer", "optim"},
    {"lr_scheduler", "lr_scheduler_type"},
    {"rl_beta dpo_beta", "beta", kImplied},
    {"orpo_alpha", "beta", kHint},
    {"dpo_label_smoothing", "label_smoothing"},
    {"dpo_loss_type", "loss_type"},
    {"dpo_loss_weights", "loss_weights"},
    {"kto_desirable_weight", "desirable_weight"},
    {"kto_undesirable_weight", "undesirable_weight"},
    {"peft_use_rslora", "use_rslora"},
    {"wandb_name mlflow_run_name", "run_name", kImplied, "; `wandb_name` is unused outside axolotl's recipes"},
    {"eval_table_max_new_tokens", "eval_max_new_tokens"},
});

constexpr auto kValues = std::to_array<ValueMap>({
    {"rl", "dpo", "objective=dpo"},
    {"rl", "ipo", "objective=dpo loss_type=ipo"},
    {"rl", "orpo", "objective=orpo"},
    {"rl", "kto", "objective=kto"},
    {"rl", "simpo", "objective=cpo loss_type=simpo"},
    {"rl", "grpo", "objective=grpo"},
    {"reward_model", "true", "objective=reward"},
    {"reward_model", "false", ""},
    {"adapter", "lora", "use_peft=true"},
    {"adapter", "qlora", "use_peft=true load_in_4bit=true"},
    {"chat_template", "jinja", "chat_template="},
    {"train_on_inputs", "true", "completion_only_loss=false assistant_only_loss=false"},
    {"train_on_inputs", "false", ""},
    {"auto_resume_from_checkpoints", "true", "resume_from_checkpoint=auto"},
    {"auto_resume_from_checkpoints", "false", ""},
    {"tiled_mlp", "true", "mlp_tile_tokens=8192"},
    {"tiled_mlp", "false", ""},
    {"activation_offloading", "legacy disk hidden_states", "activation_offloading=true"},
    {"output_router_logits", "true", "router_aux_loss_coef=0.001", kHint},
    {"output_router_logits", "false", "router_aux_loss_coef=0", kHint},
    {"bfloat16", "true", "precision=bf16"},
    {"float16", "true", "precision=fp16"},
    {"float32", "true", "precision=fp32"},
    {"bfloat16 float16 float32", "false", ""},
});

constexpr auto kRewrites = std::to_array<Rewrite>({
    {"evals_per_epoch saves_per_epoch", set_times_per_epoch,
     "`eval_steps` or `save_steps`, as a share of the run; each epoch if this is 1 or the share reaches 1. "
     "In a recipe, ignored if that key is set"},
    {"lora_target_linear", target_all_linear,
     "`lora_target_modules: all-linear`, unless that list names `embed_tokens` or `lm_head`"},
    {"batch_size", set_accumulation,
     "One rank's rows in a step, rounded down to whole micro-batches. Ignored if `gradient_accumulation_steps` is set"},
    {"sample_packing", set_packing, "`packing`. Refused unless it is off or the objective is `sft`"},
    {"tensor_parallel_size context_parallel_size sequence_parallel_degree", set_shared_batch,
     "The layout; the last is `context_parallel_size`. Their product is `ranks_per_replica`, so the batch is axolotl's"},
    {"use_tensorboard use_wandb use_mlflow", choose_trackers, "Adds that tracker to `report_to`"},
    {"wandb_project mlflow_experiment_name", set_tracker_project, "Ours, and adds that tracker to `report_to`"},
    {"eval_sequence_len", check_eval_length, "Refused unless it equals `sequence_len`"},
    {"plugins", check_plugins, "Unused if they are only faster kernels or a tracker, else refused"},
    {"tokenizer_use_mistral_common", check_mistral_tokenizer,
     "Refused unless it is off, or a flag replaces the model by a folder that has no `tekken.json` and no "
     "tokenizer is named"},
});

constexpr auto kLacking = std::to_array<Lacking>({
    {"max_packed_sequence_len", "this form of packing (see sample_packing)"},
    {"pretraining_dataset", "pretraining on a stream"},
    {"dataset_exact_deduplication", "the removal of duplicate rows"},
    {"dataset_shard_num", "shards of a data set (a slice of the split is the nearest)"},
    {"excess_length_strategy", "dropping of long rows, which it truncates", "truncate"},
    {"min_sample_len", "dropping of short rows"},
    {"curriculum_sampling", "curriculum sampling (shuffle: false is the nearest)"},
    {"default_system_message", "a default system message (a chat_template can write one)"},
    {"tokens added_tokens_overrides fix_untrained_tokens", "this way to edit the vocabulary (special_tokens adds tokens)"},
    {"num_labels", "classifiers of several labels", "1"},
    {"process_reward_model", "process reward models"},
    {"overrides_of_model_kwargs rope_scaling cls_model_config", "edits of config.json"},
    {"reinit_weights", "this way to start afresh (see random_init)"},
    {"unfrozen_parameters lisa_n_layers", "frozen layers"},
    {"gptq qat fp8 model_quantization_config* use_onebitllms", "this kind of quantized training"},
    {"quantize_moe_experts", "this switch (load_in_4bit and load_in_8bit always quantize the experts)"},
    {"peft_use_dora", "DoRA"},
    {"peft", "LoftQ"},
    {"peft_init_lora_weights", "other initializations of an adapter", "true"},
    {"peft_layers_to_transform", "adapters that differ by layer", "none"},
    {"peft_layer_replication lora_rank_pattern lora_alpha_pattern", "adapters that differ by layer"},
    {"peft_trainable_token_indices", "training of single embedding rows"},
    {"relora relora_steps jagged_restart_steps", "ReLoRA"},
    {"loraplus_lr_ratio embedding_lr embedding_lr_scale lr_groups", "learning rates that differ by parameter"},
    {"lr_quadratic_warmup cosine_constant_lr_ratio", "this shape of schedule"},
    {"dpo_use_weighting", "weighted pairs (WPO)"},
    {"dpo_norm_loss", "this switch (the loss_type sigmoid_norm is length-normalized DPO)"},
    {"use_pose scaling_softmax s2_attention", "this change to attention"},
    {"ebft diffusion kd_trainer", "this objective"},
    {"use_eaft", "entropy-adaptive fine-tuning"},
    {"trainer_cls rollout_func", "custom trainers and rollout functions"},
    {"processor_type", "models that read images or sound"},
});

constexpr std::string_view kUnused =
    "axolotl_config_path base_model_config base_model_ignore_patterns batch_flattening bench_* chunked_cross_entropy* "
    "comet_* cut_cross_entropy dataset_keep_in_memory dataset_prepared_path dataset_processes "
    "dataset_shard_idx ddp deepcompile do_bench_eval do_causal_lm_eval dp_replicate_size dp_shard_size dpo_padding_free "
    "dpo_use_liger_kernel dpo_use_logits_to_keep dynamic_checkpoint eager_attention embeddings_skip_upcast eot_tokens "
    "eval_causal_lm_metrics eval_sample_packing experimental_skip_move_to_device "
    "experts_implementation flash_attention flash_attn_* flash_optimum flex_attention flex_attn_compile_kwargs "
    "fused_attn_kernel gc_collect_steps gc_steps gpu_memory_limit gradio_* heads_k_stride hf_mlflow_log_artifacts "
    "hf_use_auth_token include_tkps is_falcon_derived_model is_llama_derived_model is_mistral_derived_model "
    "is_qwen_derived_model layer_offloading llm_int8_* lora_embedding_kernel lora_fan_in_fan_out lora_mlp_kernel "
    "lora_o_kernel lora_on_cpu lora_qkv_kernel loraplus_lr_embedding max_memory mean_resizing_embeddings merge_lora "
    "mlflow_* model_type multipack_real_batches otel_* pad_to_sequence_len peft_autocast_adapter_dtype profiler_* "
    "push_dataset_to_hub qlora_sharded_model_loading ray_* resize_token_embeddings_to_32x ring_attn_func sage_attention "
    "sample_packing_* save_first_step sdp_attention selective_checkpointing "
    "shuffle_before_merging_datasets skip_prepare_dataset strict tiled_mlp_* tokenizer_legacy tokenizer_save_jinja_files "
    "tokenizer_type tokenizer_use_fast torchdistx_path type_of_model unsloth_* use_comet use_kernels "
    "use_otel_metrics use_ray use_trackio vllm xformers_attention "
    "eta_min jagged_restart_* expert_parallel_size fp8_* freeze_mm_modules gptq_* lisa_layers_attribute lisa_step_interval relora_cpu_offload "
    "relora_prune_* streaming_multipack_buffer_size swanlab_* use_scattermoe use_sonicmoe use_swanlab";
// clang-format on

}  // namespace

Dialect axolotl_dialect() {
  return {.name = "axolotl",
          .markers = "base_model rl sequence_len",
          .defaults =
              "objective=sft output_dir=model-out max_length=512 num_train_epochs=1 lr_scheduler_type=cosine "
              "warmup_ratio=0.03 per_device_train_batch_size=1 lora_dropout=0 bnb_4bit_use_double_quant=true",
          .sections = "trl bnb_config_kwargs model_config overrides_of_model_config",
          .spellings = kSpellings,
          .values = kValues,
          .rewrites = kRewrites,
          .lacking = kLacking,
          .unused = kUnused};
}

}  // namespace preftune::cli
