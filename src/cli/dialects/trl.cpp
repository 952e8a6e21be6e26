// The keys of transformers' TrainingArguments and of TRL's configs and scripts, in their present and earlier names.
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "base/home_folder.h"
#include "base/number_text.h"
#include "cli/dialects/draft.h"
#include "cli/dialects/sources.h"
#include "cli/dialects/trackers.h"

namespace preftune::cli {
namespace {

using enum Force;

void set_special_token(Draft& draft, const Entry& entry) {
  // transformers takes every key that ends in _token for a secret, and writes this in place of its value.
  if (entry.word() == fmt::format("<{}>", entry.key)) {
    return draft.note(fmt::format("{} is {}, which hides the value that it had, so the tokenizer's own holds",
                                  entry.key, entry.text));
  }
  YamlValue tokens = draft.value("special_tokens");
  tokens.put(entry.key, entry);
  draft.set(entry, "special_tokens", tokens, kOverriding);
}

void add_likelihood_loss(Draft& draft, const Entry& entry) {
  if (entry.is_off()) return;
  std::vector<std::string> types = list_items(draft.value("loss_type"));
  if (types.empty()) types.emplace_back("sigmoid");
  std::vector<std::string> weights = list_items(draft.value("loss_weights"));
  if (weights.empty()) weights.assign(types.size(), "1");
  // As the stronger of the two keys, so that both lists grow or neither.
  Entry source = entry;
  source.is_flag = entry.is_flag || draft.by_flag("loss_type") || draft.by_flag("loss_weights");
  draft.set(source, "loss_type", fmt::format("{} sft", fmt::join(types, " ")), kOverriding);
  draft.set(source, "loss_weights", fmt::format("{} {}", fmt::join(weights, " "), entry.positive_number()),
            kOverriding);
}

// The model has one more turn after the last results.
void set_max_turns(Draft& draft, const Entry& entry) {
  const std::optional<int32_t> iterations = exact_number<int32_t>(entry.text);
  if (!iterations || *iterations < 0) entry.refuse("but must be a whole number from 0.");
  draft.set(entry, "max_turns", std::to_string(int64_t{*iterations} + 1));
}

void check_cycles(Draft& draft, const Entry& entry) {
  const Entry& schedule =
      draft.entry(draft.entry("lr_scheduler_type").is_empty() ? "lr_scheduler" : "lr_scheduler_type");
  const bool restarts = schedule.word() == "cosine_with_restarts";
  if (!entry.is_any_of(restarts ? "1" : "0.5")) entry.refuse_feature("cosine schedules of several cycles");
}

void check_packing_strategy(Draft& draft, const Entry& entry) {
  if (Entry{draft.value("packing")}.is_off() && draft.entry("sample_packing").is_off())
    return draft.list_as_unused(entry.key);
  if (!entry.is_any_of("bfd ffd"))
    entry.refuse("but preftune never divides a row between sequences. Set it to bfd, which keeps rows whole.");
}

// TRL takes one of the two keys, and writes out both. Only steps_per_generation means the same on any number of ranks.
void check_generation_batch(Draft& draft, const Entry& entry) {
  if (entry.is_off()) return;
  if (draft.entry("steps_per_generation").is_off()) {
    entry.refuse(
        "but preftune samples for several steps at once by steps_per_generation. Set that to this number divided by "
        "per_device_train_batch_size and the ranks.");
  }
  draft.list_as_unused(entry.key);
}

void set_accelerator(Draft& draft, const Entry& entry) {
  const YamlValue config = entry.tree().is_scalar() ? read_yaml(expand_home(entry.text)) : entry.tree();
  if (const Entry split = entry.part(config["split_batches"]); !split.is_off())
    return draft.set(split, "split_batches", split, kImplied);
  draft.list_as_unused(entry.key);
}

void set_parallelism(Draft& draft, const Entry& entry) {
  const YamlValue config = entry.tree();
  if (!config.is_map()) entry.refuse("but must be a map of sizes, such as {tp_size: 2}.");
  double ranks = 1;
  for (const char* key : {"tp_size", "cp_size", "sp_size"}) {
    if (const Entry size = entry.part(config[key]); !size.is_off()) ranks *= size.positive_number();
  }
  draft.set(entry, "ranks_per_replica", fmt::format("{}", ranks));
}

// Arguments of from_pretrained that do not choose the weights.
constexpr std::string_view kIdleLoading =
    "attn_implementation cache_dir device_map dtype low_cpu_mem_usage torch_dtype trust_remote_code use_cache "
    "use_flash_attention_2";

void check_reference_loading(Draft& draft, const Entry& entry) {
  const YamlValue settings = entry.tree();
  if (!settings.is_map() && !settings.is_empty()) entry.refuse("but must be a map of keys.");
  for (const YamlValue& item : settings.items) {
    const Entry setting = entry.part(item);
    if (is_listed(kIdleLoading, item.key) || setting.is_any_of(item.key == "revision" ? "main" : "false none"))
      continue;
    setting.refuse(
        "but preftune loads the reference as it loads the model. Remove it from ref_model_init_kwargs, and give "
        "ref_model_name_or_path a folder that holds the reference that you want.");
  }
  draft.list_as_unused(entry.key);
}

void set_teacher_loading(Draft& draft, const Entry& entry) {
  const YamlValue settings = entry.tree();
  if (!settings.is_map() && !settings.is_empty()) entry.refuse("but must be a map of keys.");
  for (const YamlValue& item : settings.items) {
    const Entry setting = entry.part(item);
    if (item.key == "revision") {
      draft.set(setting, "teacher_model_revision", setting, kImplied);
    } else if (is_listed("load_in_4bit load_in_8bit", item.key)) {
      draft.set(setting, "teacher_" + item.key, setting, kImplied);
    } else if (is_listed(kIdleLoading, item.key) || setting.is_any_of("false none")) {
      draft.list_as_unused(fmt::format("{}.{}", entry.key, item.key));
    } else {
      setting.refuse(
          "but preftune cannot load a teacher that way. Remove it from teacher_model_init_kwargs. teacher_load_in_4bit "
          "and teacher_load_in_8bit quantize the teacher.");
    }
  }
}

// clang-format off
constexpr auto kSpellings = std::to_array<Spelling>({
    {"model_name", "model_name_or_path"},
    {"sft_model_path", "model_name_or_path", kOverriding},
    {"ref_model", "ref_model_name_or_path"},
    {"reward_model_name_or_path", "reward_model_path"},
    {"tokenizer_name", "tokenizer_name_or_path"},
    {"dataset train_file", "dataset_name"},
    {"dataset_config_name", "dataset_config"},
    {"max_seq_length", "max_length"},
    {"max_target_length", "max_completion_length", Force::kStated,
     "; `max_answer_length` under DPO, and unused under ORPO, CPO and KTO"},
    {"shuffle_dataset", "shuffle", kHint, "; unused under SFT"},
    {"test_split_size", "eval_fraction"},
    {"batch_size", "global_batch_size"},
    {"per_gpu_train_batch_size", "per_device_train_batch_size"},
    {"per_gpu_eval_batch_size", "per_device_eval_batch_size"},
    {"lr_end", "min_lr"},
    {"peft_lora_r", "lora_r"},
    {"peft_lora_alpha", "lora_alpha"},
    {"aux_loss_coef", "router_aux_loss_coef"},
});

constexpr auto kValues = std::to_array<ValueMap>({
    {"bf16", "true full", "precision=bf16"},
    {"bf16", "false", "precision=fp32", kDefault, ", unless another key sets the precision"},
    {"bf16", "auto", ""},
    {"fp16", "true", "precision=fp16"},
    {"fp16", "false auto", ""},
    {"torch_dtype dtype", "bfloat16 bf16 torch.bfloat16", "precision=bf16", kHint,
     ", unless a key other than `bf16: false` sets the precision"},
    {"torch_dtype dtype", "float16 fp16 torch.float16", "precision=fp16", kHint,
     ", unless a key other than `bf16: false` sets the precision"},
    {"torch_dtype dtype", "float32 fp32 torch.float32", "precision=fp32", kHint,
     ", unless a key other than `bf16: false` sets the precision"},
    {"torch_dtype dtype", "auto", ""},
    {"gradient_checkpointing", "true", "recompute=full"},
    {"gradient_checkpointing", "offload offload_disk unsloth", "recompute=full activation_offloading=true"},
    {"gradient_checkpointing", "false", "recompute=auto", kHint},
    {"activation_checkpointing", "true", "recompute=full"},
    {"activation_checkpointing", "false", "recompute=auto", kHint},
    {"use_cpu no_cuda", "true", "device=cpu"},
    {"use_cpu no_cuda", "false", ""},
    {"optim", "adamw adamw_hf adamw_apex_fused adamw_anyprecision adamw_torch_xla", "optim=adamw_torch"},
    {"optim", "adamw_torch_8bit ao_adamw_8bit", "optim=adamw_8bit"},
    {"lr_scheduler_type", "cosine_with_restarts", "lr_scheduler_type=cosine"},
    {"lr_scheduler_type", "polynomial", "lr_scheduler_type=linear min_lr=1e-7"},
    {"bnb_4bit_quant_storage", "bfloat16 float16 float32", "bnb_4bit_quant_storage=uint8"},
    {"loss_type", "nll chunked_nll", "loss_type="},
    {"train_sampling_strategy", "sequential", "shuffle=false"},
    {"train_sampling_strategy", "random group_by_length", ""},
    {"truncation_side", "left", "truncation_mode=keep_end", Force::kImplied,
     "; also `max_prompt_length=1` in TRL's SFT, DPO and KTO recipes without that key"},
    {"truncation_side", "right", "truncation_mode=keep_start", Force::kImplied,
     "; `keep_prompt` in TRL's SFT, DPO and KTO recipes without `max_prompt_length`"},
});

constexpr auto kRewrites = std::to_array<Rewrite>({
    {"datasets", set_training_sources, "Ours, but an entry may have TRL's or axolotl's keys"},
    {"eval_datasets test_datasets", set_held_out_sources, "`eval_datasets`, likewise"},
    {"eos_token pad_token", set_special_token, "An entry of `special_tokens`"},
    {"rpo_alpha", add_likelihood_loss, "Adds `sft` to `loss_type`, with this weight"},
    {"report_to log_with", choose_trackers, "`all` means `tensorboard`. Trackers other than that, `wandb` and `mlflow` are unused"},
    {"max_tool_calling_iterations", set_max_turns, "`max_turns`, which is one more"},
    {"num_cycles", check_cycles, "Refused unless it is the schedule's default"},
    {"packing_strategy", check_packing_strategy, "With `packing`, refused unless it is `bfd` or `ffd`"},
    {"generation_batch_size", check_generation_batch, "Refused unless `steps_per_generation` is set, which decides"},
    {"accelerator_config", set_accelerator, "Its `split_batches`"},
    {"parallelism_config", set_parallelism, "`ranks_per_replica` is the product of `tp_size`, `cp_size` and `sp_size`"},
    {"ref_model_init_kwargs", check_reference_loading, "Refused if it asks for other weights, such as a `revision`"},
    {"teacher_model_init_kwargs", set_teacher_loading,
     "Its `revision`, `load_in_4bit` and `load_in_8bit`. Refused if it asks for other weights in any other way"},
});

constexpr auto kLacking = std::to_array<Lacking>({
    {"eval_delay", "a delay before the first evaluation"},
    {"use_dora", "DoRA"},
    {"lora_target_parameters", "LoRA on bare parameters (lora_target_modules reaches the experts)"},
    {"model_adapter_name ref_adapter_name", "several adapters in one model"},
    {"neftune_noise_alpha", "NEFTune"},
    {"label_smoothing_factor", "label smoothing of the tokens' cross-entropy"},
    {"optim_args optim_target_modules adafactor", "optimizers other than AdamW and Muon"},
    {"power", "polynomial decay of a power other than 1", "1"},
    {"timescale", "a timescale of inverse_sqrt other than the warm-up"},
    {"dataloader_drop_last", "dropping of an epoch's last, short batch"},
    {"is_encoder_decoder", "encoder-decoder models"},
    {"reference_free", "DPO without a reference (the objective cpo is the nearest)"},
    {"sync_ref_model", "a moving reference (TR-DPO)"},
    {"use_weighting", "weighted pairs (WPO)"},
    {"ld_alpha", "length-desensitised DPO (LD-DPO)", "1"},
    {"f_divergence_type", "f-divergences other than the reverse KL", "reverse_kl"},
    {"alpha", "AlphaPO's rewards"},
    {"lmbda", "distillation on the rows' own completions (GKD)", "1"},
    {"seq_kd", "distillation on the teacher's samples"},
    {"value_model_path", "a separate value model"},
    {"vllm_guided_decoding_regex vllm_structured_outputs_regex", "guided decoding"},
    {"top_entropy_quantile", "masking of tokens by entropy", "1"},
    {"entropy_coef use_adaptive_entropy", "an entropy bonus"},
    {"off_policy_mask_threshold", "masking of off-policy completions", "none"},
    {"multi_objective_aggregation", "rewards that are normalized one by one", "sum_then_normalize"},
    {"ignore_data_skip", "resuming from the first row"},
});

constexpr std::string_view kUnused =
    "activation_checkpointing_kwargs add_special_tokens append_concat_token "
    "attn_implementation auto_find_batch_size average_tokens_across_devices "
    "batch_eval_metrics bf16_full_eval cache_dir cache_implementation cast_lm_head_to_fp32 data_seed dataloader_* "
    "dataset_batch_size dataset_num_proc dataset_streaming ddp_* debug device_map disable_tqdm dispatch_batches do_eval "
    "do_predict do_train enable_jit_checkpoint entropy_coef_delta entropy_coef_max entropy_coef_min entropy_target env "
    "eval_accumulation_steps eval_do_concat_batches eval_packing eval_use_gather_object exp_name "
    "f_alpha_divergence_coef force_use_ref_model fp16_backend fp16_full_eval fp16_opt_level full_determinism "
    "generate_during_eval gradient_checkpointing_kwargs gradient_checkpointing_use_reentrant group_by_length "
    "half_precision_backend hub_* ignore_bias_buffers include_for_metrics include_inputs_for_metrics "
    "include_num_input_tokens_seen include_tokens_per_second jit_mode_eval label_names label_pad_token_id "
    "length_column_name liger_* local_batch_size local_mini_batch_size local_rank local_rollout_forward_batch_size "
    "log_completions_hub_repo log_level log_level_replica log_multimodal log_on_each_node "
    "log_unique_prompts logging_first_step logging_nan_inf_filter logging_strategy low_cpu_mem_usage "
    "mp_parameters num_completions_to_print num_generations_eval num_of_sequences chars_per_token num_sample_generations "
    "num_total_batches pad_to_multiple_of pad_token_id padding_free padding_value "
    "past_index precompute_ref_batch_size precompute_ref_log_probs prediction_loss_only project push_to_hub "
    "push_to_hub_* ray_scope ref_model_mixup_alpha ref_model_sync_steps remove_unused_columns "
    "restore_callback_states_from_checkpoint save_on_each_node save_safetensors "
    "skip_memory_metrics streaming tf32 torch_compile torch_compile_* torch_empty_cache_steps torchdynamo "
    "tpu_* trackio_* transformers_continuous_batching_config trust_remote_code use_cache use_ipex "
    "use_legacy_prediction_loop use_liger use_liger_kernel use_liger_loss use_logits_to_keep use_mps_device "
    "use_num_logits_to_keep use_transformers_* use_vllm vespo_* vllm_* wandb_* world_size";
// clang-format on

// There both sizes count one rank's samples.
void set_rank_batch(Draft& draft, const Entry& entry) {
  const Entry& part = draft.entry("mini_batch_size");
  const double samples = entry.positive_number();
  const double at_once = part.is_empty() ? samples : part.positive_number();
  const double in_update = at_once * draft.number("gradient_accumulation_steps");
  if (std::fmod(samples, in_update) != 0)
    entry.refuse("but must be a multiple of mini_batch_size x gradient_accumulation_steps.");
  draft.set(entry, "per_device_train_batch_size", fmt::format("{}", at_once));
  draft.set(entry, "num_mini_batches", fmt::format("{}", samples / in_update));
  draft.set(entry, "gradient_accumulation_steps", fmt::format("{}", samples / at_once), kOverriding);
}

// clang-format off
constexpr auto kFirstPpoSpellings = std::to_array<Spelling>({
    {"steps", "total_episodes"},
    {"query_dataset", "dataset_name"},
    {"reward_model", "reward_model_path"},
});

constexpr auto kFirstPpoRewrites = std::to_array<Rewrite>({
    {"batch_size", set_rank_batch, "One rank's samples in a step"},
    {"mini_batch_size", nullptr, "One rank's samples in a micro-batch"},
});

constexpr auto kFirstPpoLacking = std::to_array<Lacking>({
    {"use_score_scaling use_score_norm score_clip", "scaled or clipped scores (whiten_rewards is the nearest)"},
    {"early_stopping", "ending a step's updates at a KL"},
    {"kl_penalty", "this form of the KL penalty (see kl_estimator)", "kl"},
});
// clang-format on

}  // namespace

Dialect trl_dialect() {
  return {.name = "TRL and transformers",
          .sections = "lr_scheduler_kwargs model_init_kwargs generation_kwargs dataset_kwargs",
          .spellings = kSpellings,
          .values = kValues,
          .rewrites = kRewrites,
          .lacking = kLacking,
          .unused = kUnused};
}

Dialect first_ppo_dialect() {
  return {.name = "TRL's first PPOConfig",
          .markers = "batch_size+mini_batch_size batch_size+ppo_epochs batch_size+init_kl_coef",
          .defaults = "objective=ppo adap_kl_ctrl=true learning_rate=1.41e-5 lr_scheduler_type=constant temperature=1",
          .spellings = kFirstPpoSpellings,
          .rewrites = kFirstPpoRewrites,
          .lacking = kFirstPpoLacking,
          .unused =
              "accelerator_kwargs compare_steps forward_batch_size optimize_cuda_cache "
              "optimize_device_cache project_kwargs ratio_threshold target_kl task_name tracker_*"};
}

}  // namespace preftune::cli
