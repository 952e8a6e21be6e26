#include "load/head_setup.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "hf/model_config.h"
#include "hf/special_tokens.h"

namespace preftune::load {
namespace {

bool adapter_holds(const ModelSource& source, const hf::AdapterConfig* existing, const std::string& module) {
  if (existing == nullptr) return false;
  if (source.loaded_adapter) {
    return std::ranges::count(source.loaded_adapter->tensors(), module + ".weight", &TensorInfo::name) > 0;
  }
  return std::ranges::count(existing->modules_to_save, module) > 0;
}

void check_token_head(const ModelSource& source, const spec::ModelSpec& stored, const hf::AdapterConfig* existing) {
  constexpr std::string_view kAdvice =
      "Give a language model, or use this one with `preftune score`, objective: reward or reward_model_path.";
  if (existing != nullptr && existing->for_rewards) {
    throw InputError("the adapter on {} is a reward model's, and predicts no tokens. {}", source.name, kAdvice);
  }
  if (stored.has_token_head) return;
  if (!stored.tied_head || stored.head.bias || stored.scalar_head != spec::kScoreHead) {
    throw InputError("{} is a reward model, and has no head that predicts tokens. {}", source.name, kAdvice);
  }
  log_warning("{} is a reward model. Its score head is left out, and its embedding predicts tokens.", source.name);
}

void check_score_head(const ModelSettings& settings, const ModelSource& source, const spec::ModelSpec& stored,
                      const hf::AdapterConfig* existing) {
  const spec::ModelSpec& config = source.config;
  if (adapter_holds(source, existing, config.names.head)) {
    throw InputError(
        "the adapter holds {}, which a reward model lacks. Merge it with preftune-merge --merge_lora, and start from "
        "the merged model.",
        config.names.head);
  }
  if (!stored.scalar_head.empty() || adapter_holds(source, existing, config.scalar_head)) return;
  if (settings.training) {
    log_info("head       {} has no {}.weight, so a new one is drawn, normal with deviation {:g}", source.name,
             config.scalar_head, config.initial_deviation);
  } else if (!settings.random_init) {
    throw InputError(
        "{} has no reward head ({}.weight){}, so its scores would be random. Give a model that was trained with "
        "objective: reward, or a sequence classifier with one label.",
        source.name, config.scalar_head, existing != nullptr ? ", and neither has its adapter" : "");
  }
}

}  // namespace

void set_up_heads(const ModelSettings& settings, ModelSource& source) {
  spec::ModelSpec& config = source.config;
  if (settings.heads == Heads::kReward) {
    if (config.scalar_head.empty()) config.scalar_head = spec::kScoreHead;
    config.has_token_head = config.tied_head = false;
    hf::describe_as_reward_model(source.files);
    return;
  }
  if (!config.has_token_head) hf::describe_as_language_model(source.files);
  config.has_token_head = true;
  config.scalar_head_bias = settings.heads == Heads::kTokensAndValue;
  config.scalar_head = settings.heads == Heads::kTokensAndValue ? spec::kValueHead : "";
}

void check_heads(const ModelSettings& settings, const ModelSource& source, const spec::ModelSpec& stored,
                 const hf::AdapterConfig* existing) {
  if (settings.heads == Heads::kReward) {
    check_score_head(settings, source, stored, existing);
  } else {
    check_token_head(source, stored, existing);
  }
}

void set_up_padding(ModelSource& source) {
  spec::ModelSpec& config = source.config;
  const text::Tokenizer& tokenizer = source.encoder->tokenizer();
  const bool can_grow = source.trains_embeddings();
  const int64_t limit = can_grow ? std::max<int64_t>(config.vocabulary, tokenizer.size() + 1) : config.vocabulary;
  const std::optional<int32_t> padding =
      hf::settle_padding(source.files, tokenizer, source.encoder->chat_template(), limit);
  if (padding && *padding >= config.vocabulary) source.resize_vocabulary(std::max(*padding + 1, tokenizer.size()));
  // The token that was the padding may be the one at which rewards are read, and then its embedding must learn.
  if (config.padding_token != padding) config.padding_token.reset();
}

}  // namespace preftune::load
