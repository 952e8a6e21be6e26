#include "app/sampling_options.h"

#include <array>

#include "base/number_text.h"

namespace preftune::app {
namespace {

using enum ValueKind;

constexpr uint16_t kSamples = kGenerate | kRecipe;

// clang-format off
constexpr auto kSampling = std::to_array<Option>({
    {"prompt", kText, "", kGenerate, "One prompt, whose answer is printed as text."},
    {"apply_chat_template", kWord, "auto", kGenerate,
     "Treat a string prompt as a user's message. auto: do so for --prompt, if the model has a chat template.",
     "auto true false"},
    {"max_completion_length", kSize, "256", kSamples, "The most tokens in an answer.", "",
     "max_new_tokens response_length", "ppo=53 grpo=512"},
    {"min_new_tokens", kCount, "0", kSamples, "No end token is drawn until an answer has so many tokens.", "", "",
     "ppo grpo"},
    {"num_generations", kSize, "1", kSamples, "Answers to each prompt, which is computed once.", "", "", "grpo=8"},
    {"do_sample", kBoolean, "true", kSamples, "false always picks the likeliest token.", "", "", "ppo grpo"},
    {"temperature", kNonNegative, "1", kSamples, "Divides the logits. For generate, 0 picks the likeliest token.", "",
     "", "ppo=0.7 grpo"},
    {"top_k", kCount, "0", kSamples, "If positive, sample only from so many of the likeliest tokens.", "", "",
     "ppo grpo"},
    {"top_p", kShare, "1", kSamples, "Sample only from the likeliest tokens that hold this much probability.", "", "",
     "ppo grpo"},
    {"stop_token", kWord, "", kSamples,
     "eos, the default without stop_token_id: the model's end tokens end an answer. none: they do not.", "eos none", "",
     "ppo grpo"},
    {"stop_token_id", kList, "", kSamples, "Ids of tokens that end an answer.", "", "", "ppo grpo"},
    {"max_concurrent_samples", kSize, "auto", kSamples,
     "The most answers that a data rank samples at once. auto: 16 for generate, else the planner's choice.", "auto", "",
     "ppo grpo"},
});
// clang-format on

// Below this a draw is greedy to fp32's precision, and logits / temperature may overflow.
constexpr double kColdest = 1e-20;

data::Tokens stop_token_ids(const Options& options) {
  data::Tokens ids;
  for (const std::string& word : split_words(options.text("stop_token_id"))) {
    const int32_t id = exact_number<int32_t>(word).value_or(-1);
    if (id < 0) options.refuse("stop_token_id", "but must hold token ids: whole numbers from 0.");
    ids.push_back(id);
  }
  return ids;
}

}  // namespace

std::span<const Option> sampling_options() { return kSampling; }

generate::GenerationSettings generation_settings(const Options& options) {
  const bool cold = options.number("temperature") < kColdest;
  if (cold && options.command() != kGenerate) {
    options.refuse("temperature", "but training divides the logits by it. Raise it, or set do_sample to false.");
  }
  generate::GenerationSettings settings{.sampling = {.temperature = cold ? 1 : options.number("temperature"),
                                                     .top_k = options.integer("top_k"),
                                                     .top_p = options.number("top_p"),
                                                     .greedy = cold || !options.boolean("do_sample")},
                                        .max_new_tokens = options.integer("max_completion_length"),
                                        .min_new_tokens = options.integer("min_new_tokens"),
                                        .end_tokens = stop_token_ids(options),
                                        .most_sequences = options.integer_unless_auto("max_concurrent_samples")};
  const std::string stop = options.text("stop_token");
  settings.ends_with_model = stop == "eos" || (stop.empty() && settings.end_tokens.empty());
  if (settings.min_new_tokens > settings.max_new_tokens) {
    options.refuse("min_new_tokens", "which is more than max_completion_length. Lower the one, or raise the other.");
  }
  return settings;
}

}  // namespace preftune::app
