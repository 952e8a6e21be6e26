#include "hf/rope_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

namespace preftune::hf {
namespace {

using Scaling = spec::RopeSpec::Scaling;

constexpr const char* kOriginalLength = "original_max_position_embeddings";

void read_yarn(const ConfigFields& config, const ConfigFields& rope, spec::RopeSpec& spec) {
  spec.truncate = rope.get<bool>("truncate", true);
  spec.original_length =
      rope.has(kOriginalLength) ? rope.get<double>(kOriginalLength) : config.get<double>("max_position_embeddings");
  spec.beta_fast = rope.get<double>("beta_fast", 32);
  spec.beta_slow = rope.get<double>("beta_slow", 1);
  const auto amplitude = [&](double mscale) { return 1 + 0.1 * mscale * std::log(std::max(1.0, spec.factor)); };
  const auto mscale = rope.get_or_zero<double>("mscale");
  const auto of_all = rope.get_or_zero<double>("mscale_all_dim");
  spec.amplitude = rope.get<double>("attention_factor",
                                    mscale > 0 && of_all > 0 ? amplitude(mscale) / amplitude(of_all) : amplitude(1));
}

std::vector<double> read_pair_factors(const ConfigFields& rope, const char* key, int pairs) {
  const auto is_positive = [](const nlohmann::json& factor) { return factor.is_number() && factor > 0; };
  if (!rope.has(key) || !rope.raw(key).is_array() || std::ssize(rope.raw(key)) != pairs ||
      !std::ranges::all_of(rope.raw(key), is_positive)) {
    rope.refuse(key, fmt::format("a list of {} positive numbers, one for each rotated pair", pairs));
  }
  return rope.raw(key).get<std::vector<double>>();
}

// transformers turns to long_factor for a whole batch once any of its rows exceeds the original length.
void read_longrope(const ConfigFields& config, const ConfigFields& rope, spec::RopeSpec& spec) {
  spec.pair_factors = read_pair_factors(rope, "short_factor", spec.width / 2);
  const auto longest = config.get<int64_t>("max_position_embeddings");
  const auto original = config.get<int64_t>(kOriginalLength, rope.get<int64_t>(kOriginalLength, longest));
  if (original == 1) config.refuse(kOriginalLength, "above 1");
  if (read_pair_factors(rope, "long_factor", spec.width / 2) != spec.pair_factors) spec.longest_text = original;
  spec.original_length = static_cast<double>(original);
  const double stretch = std::max(1.0, rope.get<double>("factor", static_cast<double>(longest) / spec.original_length));
  spec.amplitude =
      rope.get<double>("attention_factor", std::sqrt(1 + std::log(stretch) / std::log(spec.original_length)));
}

spec::RopeSpec read_scaling(const ConfigFields& config, const ConfigFields& rope, int width, double theta) {
  spec::RopeSpec spec{.width = width, .theta = rope.get<double>("rope_theta", theta)};
  const char* type_key = rope.either("rope_type", "type");
  const auto type = rope.get<std::string>(type_key, "default");
  // The first releases of Phi-3 called longrope su, and then yarn.
  if (type == "longrope" || type == "su" || (type == "yarn" && rope.has("long_factor"))) {
    spec.scaling = Scaling::kLongRope;
    read_longrope(config, rope, spec);
  } else if (type == "dynamic") {
    spec.longest_text = config.get<int64_t>("max_position_embeddings");
  } else if (type == "linear") {
    spec.scaling = Scaling::kLinear;
    spec.factor = rope.get<double>("factor");
  } else if (type == "yarn") {
    spec.scaling = Scaling::kYarn;
    spec.factor = rope.get<double>("factor");
    read_yarn(config, rope, spec);
  } else if (type == "llama3") {
    spec.scaling = Scaling::kLlama3;
    spec.factor = rope.get<double>("factor");
    spec.original_length = rope.get<double>(kOriginalLength);
    spec.low_frequency_factor = rope.get<double>("low_freq_factor");
    spec.high_frequency_factor = rope.get<double>("high_freq_factor");
  } else if (type != "default") {
    rope.refuse(type_key, "default, linear, dynamic, llama3, yarn or longrope");
  }
  return spec;
}

}  // namespace

spec::RopeSpec read_rope(const ConfigFields& config, int head_size, bool partial) {
  const ConfigFields rope = config.nested(config.either("rope_scaling", "rope_parameters"));
  const char* share_key = config.either("rotary_pct", "partial_rotary_factor");
  const double share = partial ? rope.get<double>("partial_rotary_factor", config.get<double>(share_key, 1)) : 1;
  const int width = static_cast<int>(head_size * std::min(share, 1.0));
  if (share > 1 || width == 0 || width % 2 != 0)
    config.refuse(share_key, "a share of a head that is an even number of values");
  return read_scaling(config, rope, width, config.get<double>(config.either("rotary_emb_base", "rope_theta"), 1e4));
}

spec::RopeSpec read_rope_of_layer(const ConfigFields& config, int head_size, bool sliding, double sliding_theta) {
  const ConfigFields by_type = config.nested("rope_parameters");
  if (by_type.has("rope_type") || by_type.has("rope_theta"))
    config.refuse("rope_parameters", "an object with the keys full_attention and sliding_attention");
  if (sliding) return read_scaling(config, by_type.nested("sliding_attention"), head_size, sliding_theta);
  const ConfigFields full = by_type.nested("full_attention");
  const auto theta = full.get<double>("rope_theta", config.get<double>("rope_theta"));
  return read_scaling(config, config.has("rope_scaling") ? config.nested("rope_scaling") : full, head_size, theta);
}

spec::RopeSpec read_rope_of_layer_type(const ConfigFields& config, int head_size, const char* layer_type) {
  const ConfigFields by_type = config.nested("rope_parameters");
  if (!by_type.has(layer_type)) config.refuse("rope_parameters", fmt::format("an object with the key {}", layer_type));
  const ConfigFields rope = by_type.nested(layer_type);
  const auto theta = rope.get<double>("rope_theta");
  if (rope.raw("rope_type") != "proportional") return read_scaling(config, rope, head_size, theta);
  const auto share = rope.get<double>("partial_rotary_factor", 1);
  if (share > 1) rope.refuse("partial_rotary_factor", "at most 1");
  return {.width = head_size,
          .theta = theta,
          .unrotated_pairs = head_size / 2 - static_cast<int>(share * head_size / 2),
          .scaling = Scaling::kLinear,
          .factor = rope.get<double>("factor", 1)};
}

}  // namespace preftune::hf
