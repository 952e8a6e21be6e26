#include "cli/option_table.h"

#include <array>

namespace preftune::cli {
namespace {

using enum ValueKind;

constexpr uint16_t kSamples = kGenerate | kRecipe;

// clang-format off
constexpr auto kModel = std::to_array<Option>({
    {"model_name_or_path", kText, "", kRuns | kMerge,
     "A model's or an adapter's folder, or a hub name, which is found in the cache or fetched. Required, except in a "
     "merge, where it names a base that has moved."},
    {"model_revision", kText, "main", kRuns | kFetch, "The branch, tag or commit of a hub model.", "", "revision"},
    {"random_init", kBoolean, "false", kRuns,
     "Start from random weights, given config.json alone. Without a tokenizer, each byte is a token."},
    {"tokenizer_name_or_path", kText, "", kRuns | kTokenize,
     "A folder or hub name to take the tokenizer from, in place of the model's.", "", "tokenizer"},
    {"chat_template", kText, "", kRuns | kTokenize,
     "In place of the tokenizer's: a name such as chatml or llama3, a Jinja file, or the text. The tuned model gets it too.",
     "", "chat_template_path"},
    {"chat_template_kwargs", kTree, "", kRecipe,
     "Variables for the chat template: {enable_thinking: false}. A row's column of this name overrides them."},
    {"special_tokens", kTree, "", kRecipe, "In place of the tokenizer's: {eos_token: <|im_end|>, pad_token: <pad>}."},
    {"seed", kCount, "42", kRuns, "Decides the order of the rows, random weights and samples."},
});

constexpr auto kAdapters = std::to_array<Option>({
    {"use_peft", kBoolean, "false", kRecipe, "Train a LoRA adapter, and freeze the model."},
    {"lora_model_dir", kText, "", kRuns,
     "An adapter to go on with, or to use. It supplies the rank, alpha, modules and default dropout, and implies "
     "use_peft. If preftune trained it on a quantized base, the base is quantized the same way."},
    {"lora_r", kSize, "16", kRecipe, "The adapter's rank."},
    {"lora_alpha", kPositive, "32", kRecipe, "The update is scaled by lora_alpha / lora_r."},
    {"use_rslora", kBoolean, "false", kRecipe, "Scale by lora_alpha / sqrt(lora_r) instead."},
    {"lora_dropout", kBelowOne, "0.05", kRecipe,
     "The share of an adapter's inputs that are dropped, if disable_dropout is false. ppo drops none."},
    {"lora_target_modules", kList, "", kRecipe,
     "The ends of the names of the linear modules to adapt, one regular expression for their whole names, or "
     "all-linear. By default PEFT's for the family.", "",
     "target_modules"},
    {"lora_modules_to_save", kList, "", kRecipe, "The embedding, the head or norms, to be trained whole and saved too.",
     "", "modules_to_save"},
    {"lora_task_type", kWord, "causal_lm", kRecipe, "What the adapter is for. A reward model's is always seq_cls.",
     "causal_lm seq_cls"},
    {"load_in_8bit", kBoolean, "false", kRuns, "Hold the layers' matrices in 8 bits, with a scale for each row. Activations are not quantized."},
    {"load_in_4bit", kBoolean, "false", kRuns, "Quantize the layers' matrices while they load (QLoRA)."},
    {"bnb_4bit_quant_type", kWord, "nf4", kRuns, "The 4-bit format.", "nf4"},
    {"bnb_4bit_use_double_quant", kBoolean, "false", kRuns, "Quantize the scales too, which saves 0.37 bits a weight.", "",
     "use_bnb_nested_quant"},
    {"bnb_4bit_compute_dtype", kWord, "", kRuns, "bitsandbytes' way to set precision.", "float32 bfloat16 float16"},
    {"bnb_4bit_quant_storage", kWord, "uint8", kRuns, "The codes are bytes, which any layout can divide.", "uint8"},
    {"merge_lora", kBoolean, "false", kMerge, "Fold the adapter into its base, and write a whole model."},
    {"merge_base", kWord, "auto", kMerge,
     "What a QLoRA adapter is folded into. auto: the quantized values, as in training.", "auto quantized original"},
});

constexpr auto kOptimiser = std::to_array<Option>({
    {"optim", kWord, "adamw_torch", kRecipe,
     "AdamW on fp32 master weights. The names with 8bit keep the moments in a byte each. Nothing is ever paged. muon: "
     "Muon for the hidden matrices, and AdamW for the rest.",
     "adamw_torch adamw_torch_fused paged_adamw_32bit adamw_bnb_8bit adamw_8bit paged_adamw_8bit muon"},
    {"muon_momentum", kBelowOne, "0.95", kRecipe, "The decay of Muon's momentum."},
    {"offload_optimizer", kBoolean, "false", kRecipe,
     "Keep the moments, and in 16 bits the master weights, in pinned host memory."},
    {"learning_rate", kNonNegative, "1e-6", kRecipe, "The rate after warm-up.", "", "",
     "* sft=2e-5 reward=1e-4 ppo=3e-6"},
    {"lr_scheduler_type", kWord, "linear", kRecipe, "How the rate changes. constant has no warm-up.",
     "linear cosine cosine_with_min_lr inverse_sqrt constant constant_with_warmup warmup_stable_decay"},
    {"num_decay_steps", kStepsOrZero, "", kRecipe,
     "Under warmup_stable_decay, the steps of the decay; below 1, a share of the run."},
    {"num_stable_steps", kStepsOrZero, "", kRecipe, "The steps before it at the full rate. Unset: the decay ends the run."},
    {"warmup_type", kWord, "linear", kRecipe, "The shape of that schedule's warm-up.", "linear cosine 1-sqrt"},
    {"decay_type", kWord, "cosine", kRecipe, "The shape of its decay.", "linear cosine 1-sqrt"},
    {"min_lr", kNonNegative, "", kRecipe, "Where the decay ends, if not at 0.", "", "min_learning_rate"},
    {"min_lr_rate", kBelowOne, "", kRecipe, "The same, as a share of learning_rate.", "", "cosine_min_lr_ratio min_lr_ratio"},
    {"warmup_ratio", kBelowOne, "0", kRecipe, "The share of the run that is warm-up, unless warmup_steps is set."},
    {"warmup_steps", kStepsOrZero, "0", kRecipe,
     "Steps over which the rate rises from 0 (from min_lr under warmup_stable_decay); below 1, a share of the run."},
    {"weight_decay", kNonNegative, "0", kRecipe, "Decoupled decay of all trained weights except biases and norm weights."},
    {"adam_beta1", kBelowOne, "0.9", kRecipe, "The decay of the first moment."},
    {"adam_beta2", kBelowOne, "0.999", kRecipe, "The decay of the second moment."},
    {"adam_epsilon", kPositive, "1e-8", kRecipe, "Added to the root of the second moment."},
    {"max_grad_norm", kNonNegative, "1", kRecipe, "Clip the gradient to this norm. 0: never."},
});

constexpr auto kBatches = std::to_array<Option>({
    {"num_train_epochs", kPositive, "3", kRecipe, "Passes over the rows; need not be whole."},
    {"max_steps", kInteger, "-1", kRecipe, "If positive, the length of the run, in place of num_train_epochs."},
    {"total_episodes", kSize, "", kRecipe, "The length of the run in samples, unless max_steps is set.", "", "", "ppo"},
    {"global_batch_size", kSize, "auto", kRecipe,
     "Rows in a step; for grpo and rloo, completions. auto: that of the resumed run, else per_device_train_batch_size x "
     "gradient_accumulation_steps (or steps_per_generation, if larger) x ranks.", "auto"},
    {"per_device_train_batch_size", kSize, "8", kRecipe,
     "The most rows in a micro-batch, except under packing; for grpo and rloo, completions, but a router loss keeps "
     "groups whole."},
    {"gradient_accumulation_steps", kSize, "1", kRecipe, "A factor of the global batch, when that is auto."},
    {"ranks_per_replica", kSize, "1", kRecipe,
     "When the global batch is auto, so many ranks count as one, as under axolotl's tensor and context parallelism."},
    {"split_batches", kBoolean, "false", kRecipe, "When the global batch is auto, all the ranks count as one."},
    {"packing", kBoolean, "false", kRecipe,
     "Fill a step with rows up to global_batch_size x max_length tokens. Each row attends only to itself.", "", "", "sft"},
    {"per_device_eval_batch_size", kSize, "8", kRecipe | kScore,
     "The most rows in a micro-batch of an evaluation; for grpo and rloo, completions, but a router loss keeps groups "
     "whole."},
});

constexpr auto kHardware = std::to_array<Option>({
    {"device", kWord, "auto", kRuns | kDoctor, "auto: cuda if there is a GPU.", "auto cpu cuda"},
    {"precision", kWord, "auto", kRuns,
     "The type of matmuls and activations. auto: bf16 where there are units for it, else fp16 on a GPU and fp32 on a "
     "CPU. fp16 trains with dynamic loss scaling.", "auto fp32 bf16 fp16"},
    {"device_memory", kBytes, "auto", kRecipe,
     "What one rank may use, with CUDA's own needs. auto: what is free on its GPU, or its share of the host's memory.", "auto"},
    {"python", kText, "python3", kRecipe,
     "The interpreter of reward_funcs, tools, environment_factory, W&B and MLflow, or a shell line that starts it."},
    {"collectives", kWord, "auto", kRuns | kDoctor, "auto: nccl on GPUs. Under mpi, ranks may share a GPU.", "auto nccl mpi"},
    {"collective_timeout", kPositive, "300", kRuns | kDoctor,
     "Seconds in a collective, or without a sign of life while loading or saving, before the missing ranks are named "
     "and the job ends. A flush to disk, or a save in the background, gets ten times as long."},
    {"check_gpu", kBoolean, "true", kRuns,
     "Before any work on a GPU, tests the job's operations there against a float64 reference, and stops if one is wrong."},
    {"use_cudnn", kBoolean, "true", kRuns,
     "On sm_90 and sm_100, lets cuDNN run attention where it passes check_gpu and the plan has room. With false, in fp32 "
     "and for generate, our own kernels do."},
});

constexpr auto kLayout = std::to_array<Option>({
    {"tensor_parallel_size", kSize, "auto", kRuns,
     "Ranks that share one copy of the model. auto, here and below: the planner's choice; 1 for generate.", "auto"},
    {"context_parallel_size", kSize, "auto", kRecipe | kScore,
     "Ranks that divide the tokens of each row. Ranks = data x context x tensor.", "auto"},
    {"zero_stage", kWord, "auto", kRecipe | kScore,
     "Divide among data and context ranks: 1 the optimizer's state, 2 the gradients too, 3 the weights too.", "auto 0 1 2 3"},
    {"zero_group_size", kSize, "auto", kRecipe,
     "How many neighbouring data and context ranks divide one copy of that state. auto: all of them, or those of a node.", "auto",
     "zero_hpz_partition_size"},
    {"recompute", kWord, "auto", kRecipe,
     "Gradient checkpointing. What the backward pass computes again: selective for norms and activation functions, full for whole layers.",
     "auto none selective full"},
    {"mlp_tile_tokens", kCount, "auto", kRecipe | kScore,
     "The most tokens that an MLP or the experts take at a time. 0: all. The backward pass computes each tile again.",
     "auto"},
    {"activation_offloading", kWord, "auto", kRecipe,
     "Keep the input of each layer in pinned host memory until the backward pass. It implies recompute: full.",
     "auto true false"},
    {"sequence_parallel", kBoolean, "true", kRecipe, "Divide the tokens of norms and residuals over a tensor group."},
    {"micro_batch_tokens", kSize, "auto", kRecipe | kScore,
     "The most tokens in a micro-batch of several rows. auto: at most 1024 on a CPU, and 8192 on a GPU, for each "
     "context rank.", "auto"},
    {"logit_chunk_tokens", kSize, "auto", kRecipe,
     "The most tokens whose logits exist at once. auto: on a GPU a whole micro-batch if that fits, else halved down "
     "to 2048, or 256. It starts at 2048 for eval, and with a row of over 32768 tokens for each context rank.",
     "auto"},
    {"intra_node_bandwidth", kPositive, "", kRecipe,
     "GB/s that a GPU can send to another of its node, for the planner. Unset: by the card."},
    {"inter_node_bandwidth", kPositive, "", kRecipe, "The same to another node: one GPU's share of the network."},
    {"dataset_rows", kSize, "", kPlan, "The training rows, for the time of a run that max_steps does not bound."},
    {"ranks", kSize, "1", kPlan, "The ranks of the planned job."},
    {"ranks_per_node", kSize, "8", kPlan, "The most ranks on one node."},
    {"host_memory", kBytes, "", kPlan, "A node's memory, which bounds offloading. Unset: no bound."},
    {"gpu", kText, "", kPlan, "The card, such as T4, A40 or H100. It gives the rates, and the memory unless that is set."},
    {"json", kBoolean, "false", kPlan, "Print the plan as one JSON object."},
});

constexpr auto kEvaluation = std::to_array<Option>({
    {"eval_strategy", kWord, "auto", kRecipe,
     "When to evaluate the eval set. auto: steps if eval_steps is set, else epoch.", "auto steps epoch no",
     "evaluation_strategy"},
    {"eval_steps", kSteps, "", kRecipe, "Steps between evaluations, by default logging_steps; below 1, a share of the run."},
    {"eval_on_start", kBoolean, "false", kRecipe, "Evaluate before the first step too."},
    {"eval_samples", kCount, "4", kRecipe,
     "Completions that go to samples.jsonl at each evaluation, and for ppo, grpo, rloo and distill also at each "
     "logged step.", "",
     "eval_table_size", "orpo dpo cpo kto sft ppo grpo rloo distill"},
    {"eval_max_new_tokens", kSize, "64", kRecipe, "The most tokens in such a completion.", "", "", "orpo dpo cpo kto sft"},
    {"pass_at_k", kList, "", kRecipe,
     "Each k for which an evaluation gives pass@k, up to num_generations. It then also gives greedy_pass@1.", "", "",
     "grpo rloo"},
    {"pass_threshold", kNonNegative, "1", kRecipe, "The reward with which a completion passes.", "", "", "grpo rloo"},
    {"pass_reward", kText, "", kRecipe, "The named reward that must reach it. Unset: the weighted sum of all.", "", "",
     "grpo rloo"},
    {"answers_file", kText, "", kEval, "A new file for all sampled completions, as JSON lines with their rows' columns.", "",
     "", "ppo grpo rloo distill"},
    {"load_best_model_at_end", kBoolean, "false", kRecipe,
     "Save a checkpoint at each best evaluation, and write the best model in place of the last. "
     "eval_on_start does not count."},
    {"metric_for_best_model", kText, "", kRecipe, "A metric of the eval set, by default the loss; for PPO, GRPO and RLOO, the reward."},
    {"greater_is_better", kWord, "auto", kRecipe, "auto: true unless that metric's name ends in loss.", "auto true false"},
    {"early_stopping_patience", kSize, "", kRecipe, "Stop after so many evaluations in a row without a gain."},
    {"early_stopping_threshold", kNonNegative, "0", kRecipe, "A gain must be more than this."},
});

constexpr auto kOnline = std::to_array<Option>({
    {"reward_model_path", kText, "", kRecipe, "A reward model: a folder or a Hub name. It may have another tokenizer.",
     "", "", "ppo grpo rloo"},
    {"reward_model_max_length", kSize, "auto", kRecipe,
     "The longest text that it reads, in its own tokens. auto: twice the sum of max_prompt_length, "
     "max_completion_length and an environment's max_reset_length. Where prompts have no limit, the longest counts, "
     "and at least 512. auto stops at the limit of its dynamic or longrope scaling.", "auto", "", "ppo grpo rloo"},
    {"reward_model_chat_template", kText, "", kRecipe, "A Jinja file, in place of the reward model's own template.", "",
     "", "ppo grpo rloo"},
    {"reward_model_load_in_4bit", kBoolean, "false", kRecipe, "Quantize the reward model while it loads.", "", "",
     "ppo grpo rloo"},
    {"reward_command", kText, "", kRecipe,
     "A shell line that reads a JSON line for each sample, and writes a line with its reward.", "", "", "ppo grpo rloo"},
    {"reward_funcs", kList, "", kRecipe,
     "Python functions with TRL's signature: dotted paths from the working directory, or the names of TRL's own.", "",
     "", "ppo grpo rloo"},
    {"tools", kList, "", kRecipe, "Python functions that the model may call between its turns, as dotted paths.", "", "",
     "grpo rloo"},
    {"environment_factory", kText, "", kRecipe,
     "The dotted path of a Python class with TRL's reset(), whose other public methods are tools.", "", "", "grpo rloo"},
    {"environment_command", kText, "", kRecipe,
     "A shell line that serves episodes of several turns, in JSON lines.", "", "", "grpo rloo"},
    {"max_turns", kSize, "", kRecipe,
     "The most turns of the model in an episode. Unset: no limit on turns.", "", "", "grpo rloo"},
    {"max_reset_length", kCount, "2048", kRecipe,
     "The most tokens that the tools' schemas and an environment's reset may add to a prompt.", "", "", "grpo rloo"},
    {"environment_cohorts", kSize, "2", kRecipe,
     "Episodes take turns in so many cohorts: one is sampled while the environment serves the others.", "", "",
     "grpo rloo"},
    {"reward_workers", kSize, "1", kRecipe,
     "Copies of reward_command, of environment_command and of the Python process that run on each node.",
     "", "", "ppo grpo rloo"},
    {"reward_timeout", kPositive, "300", kRecipe,
     "Seconds for which one of those may give no answer while it owes one.", "", "", "ppo grpo rloo"},
    {"reward_weights", kList, "", kRecipe,
     "The weights of the reward model, of each of reward_funcs, and of reward_command, in that order. NAME=WEIGHT "
     "weighs one of the command's named rewards. By default 1.", "",
     "", "ppo grpo rloo"},
    {"num_ppo_epochs", kSize, "4", kRecipe, "Passes over a step's samples.", "", "ppo_epochs", "ppo"},
    {"num_mini_batches", kSize, "1", kRecipe, "Updates in each such pass.", "", "", "ppo"},
    {"mini_batch_size", kSize, "", kRecipe, "Samples in an update, in place of num_mini_batches.", "", "", "ppo"},
    {"num_iterations", kSize, "1", kRecipe, "Passes over a step's samples.", "", "", "grpo rloo"},
    {"steps_per_generation", kSize, "", kRecipe,
     "Micro-batches that are sampled at once. Divided by gradient_accumulation_steps, which is its default, it gives the "
     "updates in each pass.", "", "", "grpo rloo"},
    {"filter_groups", kBoolean, "false", kRecipe, "Sample further prompts in place of groups whose rewards are all equal.",
     "", "", "grpo rloo"},
    {"max_num_gen_batches", kSize, "10", kRecipe,
     "The most batches that filter_groups samples for a step. Groups that are not replaced by then stay.", "", "",
     "grpo rloo"},
    {"ds3_gather_for_generation", kWord, "auto", kRecipe,
     "Under ZeRO stage 3, gather all weights once for a step's sampling, and not for each token. auto: if they fit.",
     "auto true false", "", "ppo grpo rloo distill"},
});

constexpr auto kSampling = std::to_array<Option>({
    {"prompt", kText, "", kGenerate, "One prompt, whose completion is printed as text."},
    {"apply_chat_template", kWord, "auto", kGenerate,
     "Treat a string prompt as a user's message. auto: do so for --prompt, if the model has a chat template.",
     "auto true false"},
    {"keep_columns", kBoolean, "false", kGenerate, "Repeat the columns of each input line in its completions' lines."},
    {"max_completion_length", kSize, "256", kSamples,
     "The most tokens in a completion, or in all of an episode after its prompt.", "",
     "max_new_tokens response_length", "ppo=53 grpo=512 rloo=512 distill=512"},
    {"min_new_tokens", kCount, "0", kSamples, "No stop token is drawn until a completion, or an episode's turn, has so many tokens.",
     "", "", "ppo grpo rloo distill"},
    {"num_generations", kSize, "1", kSamples, "Completions to each prompt, which is computed once.", "", "", "grpo=8 rloo=2"},
    {"do_sample", kBoolean, "true", kSamples, "false always picks the likeliest token.", "", "", "ppo grpo rloo distill"},
    {"temperature", kNonNegative, "1", kSamples, "Divides the logits. For generate, 0 picks the likeliest token.", "",
     "", "ppo=0.7 grpo rloo distill"},
    {"top_k", kCount, "0", kSamples, "If positive, sample only from so many of the likeliest tokens.", "", "",
     "ppo grpo rloo distill"},
    {"top_p", kShare, "1", kSamples, "Sample only from the likeliest tokens that hold this much probability.", "", "",
     "ppo grpo rloo distill"},
    {"min_p", kNonNegative, "0", kSamples,
     "Sample only from tokens with at least this share of the likeliest one's probability, up to 1.", "", "",
     "ppo grpo rloo distill"},
    {"repetition_penalty", kPositive, "1", kSamples,
     "From 0.01 to 100. Above 1, makes the tokens of the prompt and of the completion so far less likely.", "", "",
     "ppo grpo rloo distill"},
    {"stop_token", kWord, "", kSamples,
     "eos, the default without stop_token_id: the model's EOS tokens end a completion. none: they do not.", "eos none", "",
     "ppo grpo rloo distill"},
    {"stop_token_id", kList, "", kSamples, "Ids of tokens that end a completion.", "", "", "ppo grpo rloo distill"},
    {"max_concurrent_samples", kSize, "auto", kSamples,
     "The most completions that a data or context rank samples at once. auto: 16 for generate, else the planner's choice.", "auto", "",
     "ppo grpo rloo distill"},
});

constexpr auto kOutput = std::to_array<Option>({
    {"output_dir", kText, "trainer_output", kRecipe, "Where the model, the checkpoints and the metrics go."},
    {"sweep", kTree, "", kRecipe,
     "Keys with lists of values: {learning_rate: [1e-6, 5e-6], beta: [0.1, 0.5]}. Each combination is a run, in a "
     "folder of its own in output_dir."},
    {"sweep_index", kCount, "", kRecipe, "Which of those runs this is, from 0. Unset: SLURM_ARRAY_TASK_ID."},
    {"overwrite_output_dir", kBoolean, "false", kRecipe | kMerge,
     "Replace an earlier run or model of preftune's, once the new one has saved. Other files are never removed."},
    {"resume_from_checkpoint", kText, "", kRecipe,
     "A checkpoint, or auto: the newest whole one in output_dir, else a fresh start."},
    {"changed_resume", kWord, "auto", kRecipe,
     "auto: a resume with other training rows, models or loss settings is refused. allow: it goes on if the trained "
     "tensors keep their names and shapes, and recipe.yaml says what has changed.", "auto allow"},
    {"logging_steps", kSteps, "10", kRecipe, "Steps between lines of metrics.jsonl; below 1, a share of the run."},
    {"report_to", kList, "", kRecipe,
     "Any of wandb, mlflow and tensorboard, which get the metrics too. all means tensorboard. Other trackers are unused."},
    {"run_name", kText, "", kRecipe, "The run's name in W&B and MLflow. Unset: the last part of output_dir."},
    {"log_completions", kBoolean, "true", kRecipe, "Send them the lines of samples.jsonl too, as tables."},
    {"wandb_project", kText, "", kRecipe, "Unset: WANDB_PROJECT, or else preftune."},
    {"wandb_entity", kText, "", kRecipe, "The team. Unset: WANDB_ENTITY, or else your default."},
    {"wandb_mode", kWord, "", kRecipe, "Unset: WANDB_MODE, or else online if that works, and offline if not.",
     "online offline disabled"},
    {"mlflow_tracking_uri", kText, "", kRecipe, "A server or a local store. Unset: MLFLOW_TRACKING_URI, or else MLflow's default."},
    {"mlflow_experiment_name", kText, "", kRecipe, "Unset: MLFLOW_EXPERIMENT_NAME, or else preftune."},
    {"logging_dir", kText, "", kRecipe, "Where TensorBoard's event files go. Unset: the folder runs in output_dir."},
    {"log_timers", kBoolean, "false", kRecipe, "Print the table of timers.json at the end, as profile does."},
    {"profile", kBoolean, "false", kRecipe, "Write trace.json, and time each operation on a GPU too."},
    {"profile_steps", kSize, "3", kRecipe, "How many of the job's first steps the trace covers."},
    {"save_strategy", kWord, "steps", kRecipe, "When to write checkpoints. Unless no, the last step has one.",
     "steps epoch no"},
    {"save_steps", kSteps, "500", kRecipe, "Steps between checkpoints; below 1, a share of the run."},
    {"save_minutes", kPositive, "", kRecipe, "Also save when so many minutes have passed without a checkpoint."},
    {"save_in_background", kWord, "auto", kRecipe,
     "Copy the state to host memory, and write it while training goes on. auto: if it fits.", "auto true false"},
    {"save_dtype", kWord, "auto", kRecipe | kMerge,
     "The type of the written model. auto: the input model's, unless that would lose the update; then, and for an "
     "adapter, fp32. In a merge without merge_lora, auto is the run's save_dtype.",
     "auto fp32 bf16 fp16"},
    {"save_only_model", kBoolean, "false", kRecipe,
     "Leave the optimizer's state out of checkpoints, except for the one that a stop saves. The others cannot be "
     "resumed exactly."},
    {"save_final_model", kBoolean, "true", kRecipe, "Write the tuned model at the end. A benchmark can do without."},
    {"save_total_limit", kCount, "", kRecipe,
     "If positive, keep only so many checkpoints. The newest stays, and with load_best_model_at_end the best."},
    {"time_limit_minutes", kPositive, "auto", kRecipe,
     "Save and exit 75 within so many minutes of the start. auto: before SLURM_JOB_END_TIME, if that is set.", "auto no"},
    {"loss_watchdog_threshold", kPositive, "", kRecipe, "A step with a higher loss is skipped."},
    {"loss_watchdog_patience", kSize, "3", kRecipe,
     "So many such steps in a row end the run, with a checkpoint if any update was made."},
    {"check", kBoolean, "false", kMerge, "Verify every checksum of the checkpoint."},
});

// clang-format on

}  // namespace

std::span<const OptionGroup> option_groups() {
  static const std::array groups{
      OptionGroup{"Model", kModel},
      OptionGroup{"Data", source_options()},
      OptionGroup{"Rows", data_options()},
      OptionGroup{"Objective", objective_options()},
      OptionGroup{"PPO and GRPO", kOnline},
      OptionGroup{"Sampling", kSampling},
      OptionGroup{"LoRA and QLoRA", kAdapters},
      OptionGroup{"Optimizer", kOptimiser},
      OptionGroup{"Batches", kBatches},
      OptionGroup{"Hardware", kHardware},
      OptionGroup{"Layout", kLayout},
      OptionGroup{"Evaluation", kEvaluation},
      OptionGroup{"Output", kOutput},
  };
  return groups;
}

}  // namespace preftune::cli
