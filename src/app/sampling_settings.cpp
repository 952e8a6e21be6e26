#include "app/sampling_settings.h"

#include "base/number_text.h"

namespace preftune::app {
namespace {

// Below this a draw is greedy to fp32's precision, and logits / temperature may overflow.
constexpr double kColdest = 1e-20;

data::Tokens stop_token_ids(const cli::Options& options) {
  data::Tokens ids;
  for (const std::string& word : split_words(options.text("stop_token_id"))) {
    const int32_t id = exact_number<int32_t>(word).value_or(-1);
    if (id < 0) options.refuse("stop_token_id", "but must hold token ids: whole numbers from 0.");
    ids.push_back(id);
  }
  return ids;
}

}  // namespace

generate::GenerationSettings generation_settings(const cli::Options& options) {
  const bool cold = options.number("temperature") < kColdest;
  if (cold && options.command() != cli::kGenerate) {
    options.refuse("temperature", "but training divides the logits by it. Raise it, or set do_sample to false.");
  }
  generate::GenerationSettings settings{.sampling = {.temperature = cold ? 1 : options.number("temperature"),
                                                     .top_k = options.integer("top_k"),
                                                     .top_p = options.number("top_p"),
                                                     .greedy = cold || !options.boolean("do_sample"),
                                                     .min_p = options.number("min_p"),
                                                     .repetition_penalty = options.number("repetition_penalty")},
                                        .max_new_tokens = options.integer("max_completion_length"),
                                        .min_new_tokens = options.integer("min_new_tokens"),
                                        .end_tokens = stop_token_ids(options),
                                        .most_sequences = options.integer_unless_auto("max_concurrent_samples")};
  if (settings.sampling.min_p > 1) options.refuse("min_p", "but must be from 0 to 1.");
  if (const double penalty = settings.sampling.repetition_penalty; penalty < 0.01 || penalty > 100)
    options.refuse("repetition_penalty", "but must be from 0.01 to 100. Usual values are from 1 to 1.3.");
  const std::string stop = options.text("stop_token");
  settings.ends_with_model = stop == "eos" || (stop.empty() && settings.end_tokens.empty());
  if (settings.min_new_tokens > settings.max_new_tokens) {
    options.refuse("min_new_tokens", "which is more than max_completion_length. Lower the one, or raise the other.");
  }
  return settings;
}

}  // namespace preftune::app
