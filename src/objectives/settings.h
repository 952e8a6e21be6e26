// The settings of the objectives, under their recipe keys. The defaults are in src/app/objective_options.cpp.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace preftune::objectives {

struct WeightedLoss {
  std::string type;
  double weight = 1;
};

struct AdaptiveKl {
  double target = 0;
  double horizon = 0;
};

struct PpoSettings {
  double kl_coef = 0;
  std::optional<AdaptiveKl> adaptive_kl;
  bool k3_estimator = false;
  double missing_eos_penalty = 0;
  bool whiten_rewards = false;
  double gamma = 0;
  double lam = 0;
  double cliprange = 0;
  double cliprange_value = 0;
  double vf_coef = 0;
};

enum class RewardScale : uint8_t { kGroup, kBatch, kNone };

struct GrpoSettings {
  double epsilon = 0;
  double epsilon_high = 0;
  std::optional<double> delta;
  RewardScale scale_rewards = RewardScale::kGroup;
  bool sequence_level = false;  // Of importance sampling.
  bool mask_truncated_completions = false;
  double sapo_temperature_pos = 0;
  double sapo_temperature_neg = 0;
  bool use_bias_correction_kl = false;
};

// RLOO also reads GRPO's epsilon, epsilon_high and mask_truncated_completions.
struct RlooSettings {
  bool normalize_advantages = false;
  std::optional<std::pair<double, double>> reward_clip_range;
};

struct ObjectiveSettings {
  std::string name;
  double beta = 0;
  double label_smoothing = 0;
  std::vector<WeightedLoss> losses;  // Any number for DPO; one for CPO, KTO and GRPO.

  double discopop_tau = 0;
  double cpo_alpha = 0;
  double simpo_gamma = 0;
  double desirable_weight = 1;
  double undesirable_weight = 1;
  double center_rewards_coefficient = 0;
  std::optional<double> score_l2_reg;  // Unset: it depends on the rows.

  double temperature = 1;
  int64_t max_completion_length = 0;
  PpoSettings ppo;
  GrpoSettings grpo;
  RlooSettings rloo;
};

}  // namespace preftune::objectives
