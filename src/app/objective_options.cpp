#include <array>

#include "app/read_settings.h"
#include "base/error.h"

namespace preftune {
namespace {

using enum ValueKind;

// clang-format off
constexpr auto kObjective = std::to_array<Option>({
    {"objective", kWord, "", kRecipe, "The loss. Required.", "orpo dpo"},
    {"beta", kNonNegative, "0.1", kRecipe, "ORPO: the weight of the odds ratio. DPO: the scale of the rewards."},
    {"loss_type", kWord, "", kRecipe, "DPO's loss, by default sigmoid.", "sigmoid"},
    {"label_smoothing", kBelowOne, "0", kRecipe, "DPO: the share of labels that are taken to be wrong, below 0.5."},
    {"ref_model_name_or_path", kText, "", kRecipe,
     "DPO's reference, if it is not the model as loaded. It must have the same tokenizer."},
    {"router_aux_loss_coef", kNonNegative, "", kRecipe,
     "The weight of the loss that balances a mixture's experts. By default 0.001 for DPO; for ORPO, config.json's if "
     "that sets output_router_logits, else 0."},
    {"disable_dropout", kBoolean, "true", kRecipe, "false lets lora_dropout act."},
});
// clang-format on

}  // namespace

std::span<const Option> objective_options() { return kObjective; }

ObjectiveSettings objective_settings(const Options& options) {
  ObjectiveSettings settings{options.required("objective"), options.number("beta"), options.number("label_smoothing")};
  if (settings.label_smoothing >= 0.5) options.refuse("label_smoothing", "but must be below 0.5.");
  if (settings.name == "dpo") {
    if (settings.beta == 0) options.refuse("beta", "with which DPO learns nothing. Try 0.1.");
    return settings;
  }
  const char* only_dpo = "but only the objective dpo uses it. Remove it.";
  if (settings.label_smoothing != 0) options.refuse("label_smoothing", only_dpo);
  for (const char* name : {"loss_type", "ref_model_name_or_path"}) {
    if (!options.text(name).empty()) options.refuse(name, only_dpo);
  }
  return settings;
}

}  // namespace preftune
