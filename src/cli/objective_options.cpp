#include <array>

#include "base/ascii.h"
#include "base/error.h"
#include "cli/objective_options.h"
#include "objectives/catalogue.h"

namespace preftune::cli {
namespace {

using enum ValueKind;

std::string objective_names() {
  std::string names;
  for (const objectives::ObjectiveKind& kind : objectives::objective_kinds())
    names += (names.empty() ? "" : " ") + kind.name;
  return names;
}

std::string names_of(const std::vector<objectives::LossType>& types) {
  std::string names;
  for (const objectives::LossType& type : types) names += fmt::format("{}{}", names.empty() ? "" : ", ", type.name);
  return names;
}

std::string loss_type_help() {
  std::string help = "The form of the loss; dpo may add up several.";
  for (const objectives::ObjectiveKind& kind : objectives::objective_kinds()) {
    if (!kind.loss_types.empty()) help += fmt::format(" {}: {}.", kind.name, names_of(kind.loss_types));
  }
  return help;
}

std::optional<double> number_if_set(const Options& options, std::string_view name) {
  return options.text(name).empty() ? std::nullopt : std::optional(options.number(name));
}

// Recipes often write out every key, and "0.0" is no change from "0".
bool number_changed(const Options& options, std::string_view name) {
  return number_if_set(options, name) != number_if_set(Options(options.command()), name);
}

// The entries of the objective's table that loss_type names.
std::vector<objectives::LossType> chosen_types(const Options& options) {
  const std::string objective = options.text("objective");
  const std::vector<objectives::LossType>& known = objectives::objective_kind(objective).loss_types;
  std::vector<objectives::LossType> chosen;
  for (const std::string& name : split_words(lower_case(options.text("loss_type")))) {
    const auto type = std::ranges::find(known, name, &objectives::LossType::name);
    if (type == known.end()) {
      options.refuse("loss_type",
                     fmt::format("but {} has no loss \"{}\". Choose from {}.", objective, name, names_of(known)));
    }
    chosen.push_back(*type);
  }
  if (chosen.empty() && !known.empty()) options.refuse("loss_type", "but must name a loss: " + names_of(known) + ".");
  if (chosen.size() > 1 && objective != "dpo") options.refuse("loss_type", "but only dpo adds up losses. Keep one.");
  return chosen;
}

void check_keys_of_losses(const Options& options, const std::vector<objectives::LossType>& chosen) {
  std::map<std::string, std::vector<objectives::LossType>> readers;
  for (const objectives::LossType& type : objectives::objective_kind(options.text("objective")).loss_types) {
    for (const std::string& key : split_words(type.reads)) readers[key].push_back(type);
  }
  for (const objectives::LossType& type : chosen) {
    for (const std::string& key : split_words(type.reads)) readers.erase(key);
    if (!type.needs.empty() && options.number(type.needs) == 0) {
      options.refuse(type.needs, fmt::format("but the loss_type {} needs it to be above 0.", type.name));
    }
  }
  for (const auto& [key, types] : readers) {
    if (!number_changed(options, key)) continue;
    options.refuse(key, fmt::format("but the loss_type {} does not use it (it is for {}). Remove it.", names_of(chosen),
                                    names_of(types)));
  }
}

std::vector<objectives::WeightedLoss> weighted_losses(const Options& options) {
  const std::vector<objectives::LossType> types = chosen_types(options);
  check_keys_of_losses(options, types);
  std::vector<std::string> weights = split_words(options.text("loss_weights"));
  if (weights.empty()) weights.assign(types.size(), "1");
  if (weights.size() != types.size()) {
    options.refuse("loss_weights", fmt::format("but must have one number for each loss_type ({}).", names_of(types)));
  }
  std::vector<objectives::WeightedLoss> losses;
  for (size_t i = 0; i < types.size(); ++i) {
    const std::optional<double> weight = parse_number(weights[i]);
    if (!weight || *weight < 0) options.refuse("loss_weights", "but each must be a number from 0.");
    losses.push_back({std::string(types[i].name), *weight});
  }
  if (!losses.empty() && std::ranges::max(losses, {}, &objectives::WeightedLoss::weight).weight == 0) {
    options.refuse("loss_weights", "with which nothing is learnt. Raise one.");
  }
  return losses;
}

objectives::PpoSettings ppo_settings(const Options& options) {
  const bool adaptive = options.boolean("adap_kl_ctrl");
  for (const char* name : {"gamma", "lam"}) {
    if (options.number(name) > 1) options.refuse(name, "but must be from 0 to 1.");
  }
  for (const char* name : {"target", "horizon"}) {
    if (!adaptive && number_changed(options, name)) options.refuse(name, "but kl_coef is fixed. Set adap_kl_ctrl too.");
  }
  const double kl_coef = number_if_set(options, "kl_coef").value_or(adaptive ? 0.2 : 0.05);
  if (adaptive && kl_coef == 0) options.refuse("kl_coef", "from which adap_kl_ctrl cannot move it. Try 0.2.");
  return {.kl_coef = kl_coef,
          .adaptive_kl =
              adaptive ? std::optional(objectives::AdaptiveKl{options.number("target"), options.number("horizon")})
                       : std::nullopt,
          .k3_estimator = options.text("kl_estimator") == "k3",
          .missing_eos_penalty = options.number("missing_eos_penalty"),
          .whiten_rewards = options.boolean("whiten_rewards"),
          .gamma = options.number("gamma"),
          .lam = options.number("lam"),
          .cliprange = options.number("cliprange"),
          .cliprange_value = options.number("cliprange_value"),
          .vf_coef = options.number("vf_coef")};
}

objectives::GrpoSettings grpo_settings(const Options& options) {
  static const std::map<std::string, objectives::RewardScale> scales{{"group", objectives::RewardScale::kGroup},
                                                                     {"true", objectives::RewardScale::kGroup},
                                                                     {"batch", objectives::RewardScale::kBatch},
                                                                     {"none", objectives::RewardScale::kNone},
                                                                     {"false", objectives::RewardScale::kNone}};
  const std::optional<double> delta = number_if_set(options, "delta");
  if (delta && *delta <= 1) options.refuse("delta", "but must be above 1, where every ratio starts.");
  return {.epsilon = options.number("epsilon"),
          .epsilon_high = number_if_set(options, "epsilon_high").value_or(options.number("epsilon")),
          .delta = delta,
          .scale_rewards = scales.at(options.text("scale_rewards")),
          .sequence_level = options.text("importance_sampling_level") == "sequence",
          .mask_truncated_completions = options.boolean("mask_truncated_completions"),
          .sapo_temperature_pos = options.number("sapo_temperature_pos"),
          .sapo_temperature_neg = options.number("sapo_temperature_neg"),
          .use_bias_correction_kl = options.boolean("use_bias_correction_kl")};
}

objectives::RlooSettings rloo_settings(const Options& options) {
  objectives::RlooSettings settings{.normalize_advantages = options.boolean("normalize_advantages")};
  const std::vector<std::string> range = split_words(options.text("reward_clip_range"));
  if (range.empty()) return settings;
  const std::optional<double> low = parse_number(range.front());
  const std::optional<double> high = parse_number(range.back());
  if (range.size() != 2 || !low || !high || *low >= *high)
    options.refuse("reward_clip_range", "but must be two numbers, the lower one first, such as [-1, 1].");
  settings.reward_clip_range = {*low, *high};
  return settings;
}

}  // namespace

std::span<const Option> objective_options() {
  static const std::string objectives = objective_names();
  static const std::string loss_types = loss_type_help();
  // clang-format off
  static const auto table = std::to_array<Option>({
    {"objective", kWord, "", kRecipe, "What is trained, and by which loss. Required.", objectives},
    {"beta", kNonNegative, "0.1", kRecipe,
     "The scale of the rewards; in ORPO the weight of the odds ratio, and in GRPO and RLOO that of the KL penalty. In "
     "distill, 0 is the forward KL, 1 the reverse, and between them is the generalised JSD.", "", "",
     "orpo dpo cpo kto grpo=0 rloo=0.05 distill=1"},
    {"loss_type", kList, "", kRecipe, loss_types, "", "", "dpo=sigmoid cpo=sigmoid kto=kto grpo=dapo"},
    {"loss_weights", kList, "", kRecipe, "A number for each loss_type. By default each is 1.", "", "", "dpo"},
    {"label_smoothing", kBelowOne, "0", kRecipe, "The share of labels that are taken to be wrong, below 0.5.", "", "",
     "dpo cpo"},
    {"discopop_tau", kPositive, "0.05", kRecipe, "How gradually discopop blends its two losses.", "", "", "dpo"},
    {"ref_model_name_or_path", kText, "", kRecipe,
     "The reference, if it is not the model as loaded. It must have the same tokenizer.", "", "", "dpo kto"},
    {"teacher_model_name_or_path", kText, "", kRecipe,
     "The teacher: a folder or a hub name. It may be of any family, and must have the student's tokens.", "", "", "distill"},
    {"teacher_model_revision", kText, "main", kRecipe, "The branch, tag or commit of a hub teacher.", "", "", "distill"},
    {"teacher_load_in_4bit", kBoolean, "false", kRecipe, "Quantize the teacher to NF4 while it loads.", "", "", "distill"},
    {"teacher_load_in_8bit", kBoolean, "false", kRecipe, "Hold the teacher's matrices in 8 bits.", "", "", "distill"},
    {"teacher_random_init", kBoolean, "false", kRecipe,
     "Give the teacher random weights: for timing. It still needs the student's tokenizer.", "", "", "distill"},
    {"cpo_alpha", kNonNegative, "1", kRecipe, "The weight of the chosen completions' likelihood. SimPO proper has 0.", "",
     "", "cpo"},
    {"simpo_gamma", kNonNegative, "0.5", kRecipe, "The margin that simpo asks of the rewards.", "", "", "cpo"},
    {"desirable_weight", kPositive, "1", kRecipe, "The weight of a desirable row.", "", "", "kto"},
    {"undesirable_weight", kPositive, "1", kRecipe, "The weight of an undesirable row.", "", "", "kto"},
    {"center_rewards_coefficient", kNonNegative, "0", kRecipe,
     "The weight of the square of a pair's summed scores, which centres them on 0.", "", "", "reward"},
    {"score_l2_reg", kNonNegative, "", kRecipe,
     "The weight of the scores' squares. By default 0.001 for rankings and 0 for pairs.", "", "", "reward"},

    {"kl_coef", kNonNegative, "", kRecipe,
     "The weight of the KL penalty, by default 0.05. Under adap_kl_ctrl its first value, by default 0.2.", "",
     "init_kl_coef", "ppo"},
    {"kl_estimator", kWord, "k1", kRecipe, "A token's KL: the log ratio, or k3, which is never negative.", "k1 k3", "",
     "ppo"},
    {"adap_kl_ctrl", kBoolean, "false", kRecipe, "Steer kl_coef so that the KL approaches target.", "", "", "ppo"},
    {"target", kPositive, "6", kRecipe, "The KL of a whole completion that adap_kl_ctrl aims at.", "", "", "ppo"},
    {"horizon", kPositive, "10000", kRecipe, "Samples over which adap_kl_ctrl changes kl_coef by up to a fifth.", "",
     "", "ppo"},
    {"missing_eos_penalty", kNonNegative, "0", kRecipe, "Taken from the reward of a completion that no stop token ends.", "",
     "", "ppo"},
    {"whiten_rewards", kBoolean, "false", kRecipe, "Scale the tokens' rewards to a variance of 1.", "", "", "ppo"},
    {"gamma", kNonNegative, "1", kRecipe, "The discount for each token, up to 1.", "", "", "ppo"},
    {"lam", kNonNegative, "0.95", kRecipe, "The lambda of the advantage estimate (GAE), up to 1.", "", "", "ppo"},
    {"cliprange", kPositive, "0.2", kRecipe, "How far a probability ratio may go from 1.", "", "", "ppo"},
    {"cliprange_value", kPositive, "0.2", kRecipe, "How far a value may go from that at sampling.", "", "", "ppo"},
    {"vf_coef", kNonNegative, "0.1", kRecipe, "The weight of the value loss.", "", "", "ppo"},

    {"epsilon", kPositive, "0.2", kRecipe, "How far a probability ratio may fall below 1.", "", "", "grpo rloo"},
    {"epsilon_high", kPositive, "", kRecipe,
     "How far it may rise above 1; under cispo, the largest ratio. By default epsilon.", "", "", "grpo rloo"},
    {"delta", kPositive, "", kRecipe,
     "The largest ratio where the advantage is negative. It must be above 1, and caps fully only from 1 + epsilon_high.", "", "", "grpo"},
    {"scale_rewards", kWord, "group", kRecipe,
     "The rewards whose deviation divides an advantage. true is group, and false is none.",
     "group batch none true false", "", "grpo"},
    {"importance_sampling_level", kWord, "token", kRecipe,
     "sequence gives all tokens of a completion their mean log ratio.", "token sequence", "", "grpo"},
    {"mask_truncated_completions", kBoolean, "false", kRecipe, "Leave completions that no stop token ends out of the loss.",
     "", "", "grpo rloo"},
    {"use_bias_correction_kl", kBoolean, "true", kRecipe,
     "Multiply each token's KL term by its probability ratio. Unset, a resumed run keeps its own.", "", "", "grpo"},
    {"sapo_temperature_pos", kPositive, "1", kRecipe, "The sharpness of sapo's gate for positive advantages.", "", "",
     "grpo"},
    {"sapo_temperature_neg", kPositive, "1.05", kRecipe, "The sharpness of sapo's gate otherwise.", "", "", "grpo"},

    {"normalize_advantages", kBoolean, "false", kRecipe, "Scale a step's advantages to a mean of 0 and a variance of 1.",
     "", "", "rloo"},
    {"reward_clip_range", kList, "", kRecipe, "The lowest and the highest reward, before the KL penalty.", "", "", "rloo"},

    {"router_aux_loss_coef", kNonNegative, "", kRecipe,
     "The weight of the loss that balances a mixture's experts. By default config.json's for dpo, kto, sft, grpo and rloo, "
     "and for orpo and cpo if that file sets output_router_logits; else 0."},
    {"disable_dropout", kBoolean, "true", kRecipe, "false lets lora_dropout act.", "", "",
     "orpo dpo cpo kto sft=false reward grpo=false rloo=false distill=false"},
    {"residual_dropout", kBelowOne, "0", kRecipe,
     "The share of each attention and MLP output that is dropped in training, whatever disable_dropout says.", "", "",
     "orpo dpo cpo kto sft reward"},
  });
  // clang-format on
  return table;
}

objectives::ObjectiveSettings objective_settings(const Options& options) {
  const std::string name = options.required("objective");
  objectives::ObjectiveSettings settings{.name = name,
                                         .beta = options.number("beta"),
                                         .label_smoothing = options.number("label_smoothing"),
                                         .losses = weighted_losses(options),
                                         .discopop_tau = options.number("discopop_tau"),
                                         .cpo_alpha = options.number("cpo_alpha"),
                                         .simpo_gamma = options.number("simpo_gamma"),
                                         .desirable_weight = options.number("desirable_weight"),
                                         .undesirable_weight = options.number("undesirable_weight"),
                                         .center_rewards_coefficient = options.number("center_rewards_coefficient"),
                                         .score_l2_reg = number_if_set(options, "score_l2_reg"),
                                         .ppo = ppo_settings(options),
                                         .grpo = grpo_settings(options),
                                         .rloo = rloo_settings(options)};
  if (settings.label_smoothing >= 0.5) options.refuse("label_smoothing", "but must be below 0.5.");
  if (settings.beta == 0 && (name == "dpo" || name == "cpo" || name == "kto")) {
    options.refuse("beta", "with which no preference is learnt. Try 0.1.");
  }
  if (name == "distill" && settings.beta > 1)
    options.refuse("beta", "but for distill it must be from 0, the forward KL, to 1, the reverse KL.");
  if (objectives::objective_kind(name).shape == data::RowShape::kPrompt) {
    settings.temperature = options.number("temperature");
    settings.max_completion_length = options.integer("max_completion_length");
  }
  return settings;
}

}  // namespace preftune::cli
