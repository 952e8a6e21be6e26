// Parses recipes of other trainers, and keeps what is said about them.
#pragma once

#include <gmock/gmock.h>

#include "base/error.h"
#include "cli/command_line.h"
#include "support/scratch_folder.h"

namespace preftune::cli {

inline constexpr const char* kAxolotl = R"(
base_model: org/model
rl: kto
rl_beta: 0.3
kto_undesirable_weight: 2
adapter: qlora
lora_r: 4
lora_target_linear: true
lora_target_modules: [q_proj]
sequence_len: 300
micro_batch_size: 3
num_epochs: 2
evals_per_epoch: 5
saves_per_epoch: 1
val_set_size: 0.25
bf16: auto
sample_packing: false
wandb_project:
flash_attention: true
special_tokens: {pad_token: "<pad>"}
datasets:
  - path: org/votes
    split: train[:50%]
    type: {field_prompt: ask, field_label: liked, prompt_format: "Q: {prompt}\nA:"}
  - path: org/chats
    name: english
    type: chatml.ultra
    message_property_mappings: {role: speaker, content: content}
    roles: {user: [client, user]}
)";

inline constexpr const char* kHandbook = R"(
model_name_or_path: org/model
torch_dtype: bfloat16
dataset_mixer: {org/one: 0.5, org/two: 2}
dataset_splits: [train_a, test_a]
evaluation_strategy: steps
eval_steps: 9
max_prompt_length: 500
output_dir: runs/small-dpo-lora
)";

class DialectsTest : public testing::Test {
 protected:
  Options parse(const std::string& recipe, const std::string& flags = "", Command command = kTrain) {
    std::vector<std::string> arguments = split_words(flags);
    arguments.push_back(folder_.write("recipe.yaml", recipe));
    testing::internal::CaptureStderr();
    try {
      Options options = CommandLine(command, arguments).recipe_and_flags();
      said_ = testing::internal::GetCapturedStderr();
      return options;
    } catch (const InputError&) {
      said_ = testing::internal::GetCapturedStderr();
      throw;
    }
  }

  // `expected` is like "beta=0.1 seed=3".
  void expect(const std::string& recipe, const std::string& flags, const std::string& expected) {
    const Options options = parse(recipe, flags);
    for (const std::string& pair : split_words(expected)) {
      const size_t sign = pair.find('=');
      EXPECT_EQ(options.text(pair.substr(0, sign)), pair.substr(sign + 1)) << pair << " of " << recipe << flags;
    }
  }

  ScratchFolder folder_;
  std::string said_;
};

}  // namespace preftune::cli
