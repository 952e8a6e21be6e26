#include "cli/data_options.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "cli/source_options.h"
#include "data/store/token_cache.h"
#include "objectives/catalogue.h"

namespace preftune::cli {
namespace {

using enum ValueKind;

// clang-format off
constexpr auto kRows = std::to_array<Option>({
    {"max_length", kSize, "1024", kRecipe | kScore,
     "The most tokens in a prompt and one completion. Longer rows are truncated, or dropped if a prompt's template and "
     "tools alone fill it (score, and sft on messages, truncate those too). Where completions are sampled, it bounds "
     "the prompt alone, and only if it is not the default. For score, none is the model's positions.", "none"},
    {"max_prompt_length", kSize, "auto", kRecipe | kScore,
     "The least that a prompt keeps when a row is too long, unless it loses whole exchanges. auto: half of max_length. "
     "Where completions are sampled it is the longest prompt, and auto is no limit, or max_length if that is changed.", "auto"},
    {"truncation_mode", kWord, "keep_end", kRecipe | kScore,
     "Which tokens of a truncated prompt are kept; a conversation first loses its oldest exchanges. keep_prompt: all, and "
     "a row whose prompt fills max_length, or exceeds max_prompt_length where completions are sampled, is dropped "
     "(score truncates it). A completion always keeps its start. So do a whole text, sft's messages, and a whole row "
     "under completion_only_loss: false.",
     "keep_end keep_start keep_prompt"},
    {"max_answer_length", kSize, "", kRecipe, "Truncate each completion to so many tokens, before the row is fitted to max_length.",
     "", "", "orpo dpo cpo kto"},
    {"max_replies", kSize, "5", kRecipe, "How many of a ranking's replies are kept, from the best. "
     "Unset, plan counts 2.", "", "", "reward"},
    {"dataset_text_field", kText, "text", kRecipe, "The column that holds a whole text or conversation. With text, a "
     "row's prompt and completion, or its messages, come first.", "", "",
     "sft"},
    {"completion_only_loss", kBoolean, "true", kRecipe, "Where a row is a prompt and a completion, score only the "
     "completion.", "", "", "sft"},
    {"assistant_only_loss", kBoolean, "false", kRecipe, "Score only the assistant's turns of a conversation.", "", "",
     "sft"},
    {"shuffle", kBoolean, "true", kRecipe, "Draw a new order of the rows for each epoch."},
    {"skip_bad_rows", kBoolean, "false", kRecipe | kScore,
     "Name and leave out malformed rows, instead of refusing the file."},
    {"dataset_cache_dir", kText, "auto", kRecipe,
     "Where tokens are kept for later runs, or off. auto: preftune/tokens under XDG_CACHE_HOME or ~/.cache."},
    {"dump", kBoolean, "false", kData, "Print a JSON line for each row, with prompt_ids and the ids of its completions."},
});
// clang-format on

int64_t max_length(const Options& options) {
  return options.text("max_length") == "none" ? data::kNoLimit : options.integer("max_length");
}

data::Truncation truncation(const Options& options) {
  const std::string mode = options.text("truncation_mode");
  return mode == "keep_end"     ? data::Truncation::kKeepEnd
         : mode == "keep_start" ? data::Truncation::kKeepStart
                                : data::Truncation::kKeepPrompt;
}

data::LengthLimits limits_of_prompts(const Options& options) {
  const int64_t row = max_length(options);
  const bool bounded = options.changed("max_length");
  const int64_t prompt = options.integer_unless_auto("max_prompt_length").value_or(bounded ? row : data::kNoLimit);
  if (bounded && prompt > row) {
    options.refuse("max_prompt_length", fmt::format("which is more than max_length {}. Lower it.", row));
  }
  return {std::max(row, prompt + 1), prompt};
}

data::LengthLimits limits_of_answered_rows(const Options& options) {
  const int64_t row = max_length(options);
  if (row < 2) options.refuse("max_length", "but a prompt and a completion need a token each.");
  const int64_t prompt = options.integer_unless_auto("max_prompt_length").value_or(row / 2);
  if (prompt >= row) {
    options.refuse("max_prompt_length",
                   fmt::format("which leaves no room for a completion in max_length {}. Lower it.", row));
  }
  return {row, prompt};
}

std::string cache_folder(const Options& options) {
  const std::string folder = options.text("dataset_cache_dir");
  if (folder == "off") return "";
  return folder == "auto" ? data::usual_cache_folder() : folder;
}

}  // namespace

std::span<const Option> data_options() { return kRows; }

data::DatasetSettings dataset_settings(const Options& options, data::RowShape shape) {
  data::DatasetSettings settings{
      .limits = shape == data::RowShape::kPrompt ? limits_of_prompts(options) : limits_of_answered_rows(options),
      .skip_bad_rows = options.boolean("skip_bad_rows"),
      .shape = shape,
      .training = training_sources(options),
      .held_out = held_out_sources(options),
      .eval_fraction = options.number("eval_fraction"),
      .seed = static_cast<uint64_t>(options.integer("seed")),
      .max_replies = options.integer("max_replies"),
      .text_field = options.changed("dataset_text_field") ? options.text("dataset_text_field") : "",
      .completion_only_loss = options.boolean("completion_only_loss"),
      .assistant_only_loss = options.boolean("assistant_only_loss"),
      .cache_folder = cache_folder(options),
  };
  if (settings.max_replies < 2) options.refuse("max_replies", "but a ranking needs two replies.");
  settings.limits.truncation = truncation(options);
  if (options.given("max_answer_length")) settings.limits.answer = options.integer("max_answer_length");
  for (const objectives::ObjectiveKind& kind : objectives::objective_kinds())
    settings.objectives[kind.name] = kind.shape;
  return settings;
}

data::DatasetSettings dataset_settings(const Options& options) {
  return dataset_settings(options, options.given("objective")
                                       ? objectives::objective_kind(options.text("objective")).shape
                                       : data::RowShape::kPair);
}

}  // namespace preftune::cli
