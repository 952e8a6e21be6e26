#include "io/architecture.h"

#include <cctype>
#include <nlohmann/json.hpp>

#include "io/model_json.h"

namespace preftune {
namespace {

using Json = nlohmann::ordered_json;

void set_architecture(Json& config, const char* task) {
  std::string family = config.value("model_type", "");
  if (family == "gpt_neox") family = "GPTNeoX";
  if (!family.empty()) family[0] = static_cast<char>(std::toupper(static_cast<unsigned char>(family[0])));
  config["architectures"] = Json::array({family + task});
}

}  // namespace

void describe_as_reward_model(ModelFiles& files) {
  Json config = json_of(files, kConfigFile);
  if (config.value("model_type", "") == kOpenAssistantType) return;
  set_architecture(config, "ForSequenceClassification");
  config.erase("num_labels");
  if (config.value("id2label", Json()).size() != 1 || config.value("label2id", Json()).size() != 1) {
    config["id2label"] = {{"0", "LABEL_0"}};
    config["label2id"] = {{"LABEL_0", 0}};
  }
  store_json(files, kConfigFile, config);
}

void describe_as_language_model(ModelFiles& files) {
  Json config = json_of(files, kConfigFile);
  set_architecture(config, "ForCausalLM");
  store_json(files, kConfigFile, config);
}

}  // namespace preftune
