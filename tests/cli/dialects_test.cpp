#include "app/read_settings.h"
#include "cli/data_options.h"
#include "cli/dialects/dialect.h"
#include "cli/dialects_fixture.h"
#include "cli/objective_options.h"
#include "cli/recipe.h"
#include "support/errors.h"

namespace preftune::cli {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::FieldsAre;
using testing::HasSubstr;
using testing::Pair;

TEST_F(DialectsTest, NoSettingIsDroppedInSilence) {
  const std::string axolotl = kAxolotl;
  for (const char* line :
       {"peft_layers_to_transform: 0", "peft_layers_to_transform: [0]", "peft_trainable_token_indices: [0]"})
    EXPECT_THAT([&] { parse(axolotl + line); }, RefusesWith("peft_"));

  const std::string restarts = axolotl + "lr_scheduler: cosine_with_restarts\nlr_scheduler_kwargs: ";
  expect(restarts + "{num_cycles: 1}", "", "lr_scheduler_type=cosine");
  EXPECT_THAT([&] { parse(restarts + "{num_cycles: 0.5}"); }, RefusesWith("cycles"));

  expect(axolotl + "batch_size: 12\ngradient_accumulation_steps: 2\ndataset_configs: [a]", "",
         "gradient_accumulation_steps=2");
  EXPECT_THAT(said_, AllOf(HasSubstr("batch_size"), HasSubstr("dataset_configs")));
  expect(axolotl + "deepspeed: {scheduler: {type: WarmupLR, params: {warmup_max_lr: 0.01}}}", "", "learning_rate=0.01");
  EXPECT_THAT([&] { parse("base_model: org/model\npacking_strategy: wrapped\nsample_packing: true"); },
              RefusesWith("packing_strategy"));

  const std::string types = "objective: sft\ntorch_dtype: float32\nbnb_4bit_compute_dtype: float16\n";
  expect(types, "", "precision=fp32");
  expect(types + "use_peft: true\nload_in_4bit: true", "", "precision=auto bnb_4bit_compute_dtype=float16");
  expect("objective: sft\nlr_scheduler_type: polynomial\nmin_lr_rate: 0.1", "", "min_lr= min_lr_rate=0.1");
}

TEST_F(DialectsTest, AFlagOfNoneUnsetsWhatAnotherKeyHasSet) {
  const std::string recipe = std::string(kAxolotl) + "use_wandb: true\ntest_datasets: [{path: org/more}]\n";
  expect(recipe, "--eval_fraction 0", "report_to=wandb");
  expect(recipe, "--report_to None --eval_datasets None", "report_to= eval_datasets=");
}

TEST_F(DialectsTest, NullBatchSizesDoNotMarkTheFirstPpoConfig) {
  expect("objective: ppo\nbatch_size: null\nmini_batch_size: null", "", "adap_kl_ctrl=false");
  expect("objective: ppo\nbatch_size: null\nmini_batch_size: 2", "", "adap_kl_ctrl=false mini_batch_size=2");
}

TEST_F(DialectsTest, AxolotlsKeysAndDefaultsKeepTheirMeaning) {
  expect(kAxolotl, "",
         "objective=kto beta=0.3 undesirable_weight=2 use_peft=true load_in_4bit=true lora_target_modules=all-linear "
         "max_length=300 per_device_train_batch_size=3 eval_steps=0.1 save_strategy=epoch precision=auto "
         "lr_scheduler_type=cosine warmup_ratio=0.03 lora_dropout=0 chat_template=chatml");
  EXPECT_THAT(said_, AllOf(HasSubstr("objective kto, from rl"), HasSubstr("lr_scheduler_type cosine"),
                           HasSubstr("unused here: flash_attention\n")));
  const job::JobSettings job = app::train_settings(parse(kAxolotl)).job;
  EXPECT_THAT(job.model.special_tokens, ElementsAre(Pair("pad_token", "<pad>")));
  ASSERT_EQ(job.data.training.size(), 2);
  const auto& [votes, chats] = std::tie(job.data.training[0], job.data.training[1]);
  EXPECT_EQ(votes.split, "train[:50%]");
  EXPECT_THAT(votes.mapping.columns, ElementsAre(Pair("label", "liked"), Pair("prompt", "ask")));
  EXPECT_THAT(votes.mapping.formats, ElementsAre(Pair("prompt", "Q: {prompt}\nA:")));
  EXPECT_THAT(std::tie(chats.config, chats.mapping.role_field, chats.mapping.as_messages),
              FieldsAre("english", "speaker", true));
  EXPECT_THAT(chats.mapping.roles, ElementsAre(Pair("client", "user")));
}

TEST_F(DialectsTest, AxolotlTurnsATrackerOnByNamingItsProject) {
  expect("base_model: m\nwandb_project: lab\nwandb_name: first", "",
         "report_to=wandb wandb_project=lab run_name=first");
  expect("base_model: m\nmlflow_experiment_name: lab", "", "report_to=mlflow mlflow_experiment_name=lab");
  expect(kAxolotl, "", "report_to=");
}

TEST_F(DialectsTest, KeysThatNeedArithmeticGetIt) {
  expect("{gamma_beta_ratio: 0.4, beta: 5, loss_type: sigmoid}", "",
         "objective=cpo loss_type=simpo cpo_alpha=0 simpo_gamma=2");
  expect("{gamma_beta_ratio: 0.4, beta: 5}", "--beta 10", "simpo_gamma=4");
  expect("{batch_size: 16, mini_batch_size: 2, gradient_accumulation_steps: 2, steps: 100}", "",
         "objective=ppo per_device_train_batch_size=2 gradient_accumulation_steps=8 num_mini_batches=4 "
         "total_episodes=100");
  expect("{base_model: m, batch_size: 12, micro_batch_size: 4}", "", "objective=sft gradient_accumulation_steps=3");
  expect("{response_max_length: 99, prompt_max_length: 9, alpha: 0.2}", "", "objective=orpo beta=0.2 max_length=99");
  expect("{objective: dpo, max_completion_length: 7}", "", "max_answer_length=7");
  EXPECT_THAT(objective_settings(parse("rpo_alpha: 0.5")).losses,
              ElementsAre(FieldsAre("sigmoid", 1), FieldsAre("sft", 0.5)));
  const Options assistant = parse("{is_reward_model: yes, rng_seed: 0xff, datasets: [webgpt: {val_split: 0.5}]}");
  EXPECT_EQ(assistant.integer("seed"), 255);
  EXPECT_EQ(dataset_settings(assistant).training.at(0).name, "openai/webgpt_comparisons");
  EXPECT_EQ(app::train_settings(parse("{total_episodes: 100, model_name: m}", "", kPlan)).step_limit(16), 7);
}

TEST_F(DialectsTest, RpoAlphaJoinsSeveralLossesThatHaveNoWeights) {
  for (const char* types : {"[hinge, robust]", "'hinge,robust'", R"("['hinge', 'robust']")"}) {
    EXPECT_THAT(objective_settings(parse(fmt::format("objective: dpo\nrpo_alpha: 0.5\nloss_type: {}", types))).losses,
                ElementsAre(FieldsAre("hinge", 1), FieldsAre("robust", 1), FieldsAre("sft", 0.5)))
        << types;
  }
}

TEST_F(DialectsTest, AListInOneTextMeansWhatItsItemsDo) {
  EXPECT_EQ(parse("seed: 1", "--loss_type hinge,robust").text("objective"), "dpo");
  EXPECT_EQ(parse("objective: dpo", "--report_to ['tensorboard']").text("report_to"), "tensorboard");
  const Options options =
      parse("base_model: m\nadapter: lora\nlora_target_linear: true\nlora_target_modules: q_proj,lm_head");
  EXPECT_THAT(split_words(options.text("lora_target_modules")), ElementsAre("q_proj", "lm_head"));
}

TEST_F(DialectsTest, MixedPrecisionWinsOverTheTypeOfTheWeights) {
  expect("{torch_dtype: float32, bf16: True}", "", "precision=bf16");
  expect("{bf16: false, fp16: on}", "", "precision=fp16");
  expect("{bf16: false, torch_dtype: bfloat16}", "", "precision=bf16");
  expect("{bf16: false, torch_dtype: None}", "", "precision=fp32");
}

TEST_F(DialectsTest, FlagsWinWhateverTheSpelling) {
  expect(kAxolotl, "--max-length=64 --beta 0.7 --lora_target_modules k_proj --num_train_epochs 1 --no_load_in_4bit",
         "max_length=64 beta=0.7 lora_target_modules=k_proj eval_steps=0.2 load_in_4bit=false");
  expect("{learning_rate: 1, precision: fp32, max_steps: 4}", "--lr 2 --report_to a b --max_steps None --bf16",
         "learning_rate=2 precision=bf16 max_steps=-1");
  expect("{optimizer: lion, use_dora: true}", "--optim adamw_hf --use_dora false", "optim=adamw_torch");
  expect(kHandbook, "--max_length 100", "max_prompt_length=auto");
}

TEST_F(DialectsTest, TheObjectiveIsInferredOnlyWhereOneFits) {
  expect(kHandbook, "--output_dir kto", "objective=dpo");
  EXPECT_THAT(said_, HasSubstr("output_dir, small-dpo-lora"));
  expect("desirable_weight: 2", "", "objective=kto");
  expect("{loss_type: simpo, output_dir: dpo}", "", "objective=cpo");
  expect("{beta: 0.2, hub_model_id: sft-then-orpo}", "", "objective=orpo");
  expect("output_dir: sft-then-orpo", "", "objective=");
  expect("{beta: 0.2, model_name_or_path: zephyr-dpo, output_dir: torpor}", "", "objective=");
  expect("{output_dir: dpo, run_name: kto}", "", "objective=");
}

TEST_F(DialectsTest, LaunchersConfigsSayHowTheModelIsDivided) {
  const std::string deepspeed =
      folder_.write("ds.json",
                    "{\n\t\"zero_optimization\":{\"stage\":2,\"offload_optimizer\":{\"device\":\"cpu\"}},\n"
                    "\t\"gradient_clipping\": 0.5, \"gradient_accumulation_steps\": \"auto\"\n}");
  expect("deepspeed: " + deepspeed, "", "zero_stage=2 offload_optimizer=true max_grad_norm=0.5");
  expect("deepspeed: " + deepspeed, "--zero_stage 1", "zero_stage=1");
  const std::string accelerate = folder_.write(
      "launch.yaml",
      "distributed_type: FSDP\nmixed_precision: bf16\nfsdp_config: {fsdp_sharding_strategy: SHARD_GRAD_OP}");
  expect("", "--accelerate_config " + accelerate, "zero_stage=2 precision=bf16 offload_optimizer=false");
  expect("{distributed_type: DEEPSPEED, num_machines: 1, deepspeed_config: {zero_stage: 3}}", "", "zero_stage=3");
  expect("fsdp: full_shard auto_wrap offload", "", "zero_stage=3 offload_optimizer=true");
  expect("deepspeed: stock/zero1.json", "", "zero_stage=1");
  expect("{deepspeed: false, deepspeed_config: absent.json}", "", "zero_stage=auto");
  EXPECT_THAT([&] { parse("deepspeed: absent.json"); }, RefusesWith("absent.json", "no such file"));
}

TEST_F(DialectsTest, WhatWouldChangeTheResultIsRefusedByName) {
  for (const auto& test : std::initializer_list<std::pair<std::string, const char*>>{
           {"use_dora: true", "DoRA"},
           {"{rl: dpo, sample_packing: yes}", "only the objective sft"},
           {"{packing: true, packing_strategy: wrapped}", "Set it to bfd"},
           {"{packing: true, packing_strategy: bfd_split}", "Set it to bfd"},
           {"dataloader_drop_last: true", "short batch"},
           {"generation_batch_size: 64", "several steps"},
           {"ref_model_init_kwargs: {dtype: bfloat16, revision: v2}", "revision is v2"},
           {"datasets: [{path: a, type: sharegpt, conversation: vicuna}]", "FastChat"},
           {"datasets: [{path: a, type: chatml.intel}, {path: b, type: llama3.ultra}]", "one template"},
           {"datasets: [{path: a, type: chat_template}, {path: b, type: chat_template, chat_template: chatml}]",
            "one template"},
           {"{datasets: [{path: a, type: chatml.intel}], test_datasets: [{path: b, type: zephyr.nectar}]}",
            "one template"},
           {"ld_alpha: 0", "LD-DPO"},
           {"eval_delay: 100", "a delay before"},
           {"eval_sequence_len: 77", "another length"},
           {"rl: ebft", "Choose from dpo"},
           {"optimizer: lion_8bit", "(optimizer): optim is \"lion_8bit\""},
           {"plugins: [my.Plugin]", "my.Plugin"},
           {"datasets: [{path: a, type: jeopardy}]", "jeopardy"},
           {"datasets: [{path: a, spilt: b}]", "mean split"},
           {"deepspeed: {optimizer: {type: Lamb}}", "Lamb"},
           {"sequence_length: 4", "mean sequence_len"},
           {"{lr: 1, learning_rate: 2}", "(as lr)"}}) {
    EXPECT_THAT([&] { parse(test.first); }, RefusesWith("recipe.yaml, line 1", test.second)) << test.first;
  }
  EXPECT_NO_THROW(parse("{use_dora: no, ld_alpha: 1.0, neftune_noise_alpha: , f_divergence_type: reverse_kl}"));
}

TEST_F(DialectsTest, AllFaultsAreNamedInOneGo) {
  const std::string recipe =
      "objective: dpo\nlearning_rat: 1\nbeta: high\nuse_dora: true\nseed: -1\ndesirable_weight: 2\n"
      "datasets:\n- path: a\n  spilt: b\n  shards: 2\nlr_scheduler_kwargs: {min_rl: 0, num_cycles: 3}\n";
  try {
    parse(recipe, "--max_steps many");
    FAIL();
  } catch (const InputError& faults) {
    const std::string message = faults.what();
    for (const char* part :
         {"line 2: unknown option", "line 3: beta", "line 4: use_dora", "line 5: seed", "line 6: desir",
          "line 9: a data set", "line 10: shards", "min_rl", "num_cycles", "max_steps"})
      EXPECT_THAT(message, HasSubstr(part));
    EXPECT_EQ(std::ranges::count(message, '\n'), 9) << message;
  }
  EXPECT_THAT(
      [&] { app::train_settings(parse("{objective: sft, beta: 1, min_lr: 9, profile_steps: 1, max_length: 1}")); },
      RefusesWith("beta", "min_lr", "profile_steps", "max_length", "model_name_or_path is missing"));
  std::string many;
  for (int i = 0; i < 500; ++i) many += fmt::format("key{}: 1\n", i);
  EXPECT_THAT([&] { parse(many); }, RefusesWith("key49", "rest was not checked"));
}

TEST_F(DialectsTest, TheBatchIsThatOfTheRecipesTrainer) {
  const auto on_eight_ranks = [&](const std::string& keys) {
    return app::train_settings(
               parse("per_device_train_batch_size: 3\nobjective: sft\n" + keys, "--model_name m", kPlan))
        .batch_size_on(8);
  };
  EXPECT_EQ(on_eight_ranks("tensor_parallel_size: 2"), 24);
  EXPECT_EQ(on_eight_ranks("base_model: m\ntensor_parallel_size: 2"), 12);
  EXPECT_EQ(on_eight_ranks("base_model: m\ntensor_parallel_size: 2\ncontext_parallel_size: 2"), 6);
  EXPECT_EQ(on_eight_ranks("parallelism_config: {dp_shard_size: 2, tp_size: 4}"), 6);
  EXPECT_EQ(on_eight_ranks("split_batches: true"), 3);
  EXPECT_EQ(on_eight_ranks("accelerator_config: {split_batches: true}"), 3);
  EXPECT_EQ(on_eight_ranks("accelerator_config: {split_batches: false}"), 24);
  expect("{base_model: m, tensor_parallel_size: 2}", "", "tensor_parallel_size=2");
}

TEST_F(DialectsTest, ARecipeIsRloosOnlyWhereItsKeysOrItsNameSaySo) {
  expect("{reward_funcs: [a.b], use_vllm: true}", "", "objective=grpo reward_funcs=a.b");
  expect("{reward_funcs: [a.b], use_vllm: true, output_dir: qwen-rloo}", "", "objective=rloo num_generations=2");
  expect("{reward_funcs: [a.b], use_vllm: true, normalize_advantages: true}", "", "objective=rloo beta=0.05");
}

TEST_F(DialectsTest, ARewardCommandAsAFlagReplacesTheFunctionsOnlyOfAnotherTrainersRecipe) {
  const std::string recipe = "objective: grpo\nreward_funcs: [a.b]\n";
  expect(recipe + "use_vllm: true\nreward_weights: [2]", "--reward_command cat", "reward_funcs= reward_weights=");
  expect(recipe, "--reward_command cat", "reward_funcs=a.b");
}

TEST_F(DialectsTest, WhatTrlWritesOutByDefaultAsksForNothing) {
  expect("{packing: false, packing_strategy: wrapped, shuffle_dataset: false, eos_token: <EOS_TOKEN>}", "",
         "objective=sft shuffle=true special_tokens=");
  expect(
      "{objective: grpo, gradient_accumulation_steps: 2, steps_per_generation: 2, generation_batch_size: 16, "
      "shuffle_dataset: false, ref_model_init_kwargs: {dtype: bfloat16, revision: main}}",
      "", "shuffle=false use_bias_correction_kl=true");
  expect("{activation_checkpointing: true, gradient_checkpointing: false}", "", "recompute=full");
}

TEST_F(DialectsTest, MistralsOwnTokenizerIsSetAsideOnlyWithTheModelThatHasIt) {
  const std::string recipe = "base_model: org/large\ntokenizer_use_mistral_common: true";
  const std::string flag = "--base_model " + folder_.path().string();
  EXPECT_THAT([&] { parse(recipe); }, RefusesWith("mistral-common"));
  parse(recipe, flag);
  EXPECT_THAT(said_, HasSubstr("ignoring tokenizer_use_mistral_common"));
  folder_.write("tekken.json", "{}");
  EXPECT_THAT([&] { parse(recipe, flag); }, RefusesWith("mistral-common"));
}

TEST_F(DialectsTest, ANullMaxLengthIsNoLimit) {
  expect("max_length: null", "", "max_length=none");
  expect("{max_length: null, max_seq_length: 99}", "", "max_length=99");
  expect("{max_length: 99, max_prompt_length: 50}", "--max_length None", "max_length=none max_prompt_length=50");
  EXPECT_THAT([&] { app::train_settings(parse("{packing: true, max_length: null}", "--model_name m", kPlan)); },
              RefusesWith("packing", "Give max_length a number"));
}

TEST_F(DialectsTest, APatternOfModulesKeepsItsCommasAndBrackets) {
  const std::string pattern = R"([a-z]+\.layers\.\d{1,2}\..*_pro[j])";
  const Options options = parse("model_name_or_path: m\nuse_peft: true\nlora_target_modules: '" + pattern + "'");
  EXPECT_THAT(app::model_settings(parse(recipe_text(options))).lora.asked.target_modules, ElementsAre(pattern));
}

TEST(Dialects, SetOnlyOptionsAndValuesThatExist) {
  const auto check = [](std::string_view assignments) {
    for (const std::string& one : split_words(assignments)) {
      const size_t sign = one.find('=');
      EXPECT_NO_THROW(Options(kTrain).set(one.substr(0, sign), one.substr(sign + 1), "")) << one;
    }
  };
  for (const Dialect& dialect : dialects()) {
    check(dialect.defaults);
    for (const ValueMap& map : dialect.values) check(map.sets);
    for (const Spelling& spelling : dialect.spellings) EXPECT_NE(option_named(spelling.option, kTrain), nullptr);
    for (const std::string& key : split_words(dialect.unused)) EXPECT_EQ(option_named(key, kTrain), nullptr) << key;
  }
}

}  // namespace
}  // namespace preftune::cli
