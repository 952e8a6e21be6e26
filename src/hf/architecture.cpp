#include "hf/architecture.h"

#include <nlohmann/json.hpp>

#include "hf/model_json.h"

namespace preftune::hf {

using Json = nlohmann::ordered_json;

void describe_as_reward_model(ModelFiles& files, const FamilyOutline& family) {
  Json config = json_of(files, kConfigFile);
  if (config.value("model_type", "") == kOpenAssistantType) return;
  config["architectures"] = Json::array({family.class_name + "ForSequenceClassification"});
  config.erase("num_labels");
  if (config.value("id2label", Json()).size() != 1 || config.value("label2id", Json()).size() != 1) {
    config["id2label"] = {{"0", "LABEL_0"}};
    config["label2id"] = {{"LABEL_0", 0}};
  }
  store_json(files, kConfigFile, config);
}

void describe_as_language_model(ModelFiles& files, const FamilyOutline& family) {
  Json config = json_of(files, kConfigFile);
  config["architectures"] = Json::array({family.class_name + "ForCausalLM"});
  store_json(files, kConfigFile, config);
}

}  // namespace preftune::hf
