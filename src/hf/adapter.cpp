#include "hf/adapter.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"
#include "base/paths.h"
#include "hf/architecture.h"
#include "hf/safetensors.h"
#include "tensor/boxes.h"

namespace preftune::hf {
namespace fs = std::filesystem;
namespace {

using nlohmann::ordered_json;

// Any other key must be unset, so that a variant of LoRA that a later PEFT brings is not taken for plain LoRA.
constexpr auto kKnownKeys = std::to_array<std::string_view>(
    {// Read.
     "peft_type", "task_type", "base_model_name_or_path", "revision", "r", "lora_alpha", "lora_dropout", "use_rslora",
     "target_modules", "modules_to_save", "bias", "init_lora_weights", "layers_to_transform", "exclude_modules",
     // Without effect, or only with a setting that is checked.
     "auto_mapping", "inference_mode", "peft_version", "runtime_config", "layers_pattern", "megatron_core",
     "qalora_group_size", "eva_config", "loftq_config", "corda_config", "ensure_weight_tying"});

bool is_set(const ordered_json& value) { return !value.empty() && value != false; }

// The settings of one adapter_config.json.
class Settings {
 public:
  Settings(const std::string& text, std::string origin)
      : json_(ordered_json::parse(text, nullptr, false)), origin_(std::move(origin)) {
    if (!json_.is_object()) throw InputError("{}: is not a JSON object. Download or copy it again.", origin_);
    refuse_variants();
  }

  // The key, if any, that makes target_modules more than a list of names' ends.
  const char* selector() const {
    if (at("target_modules").is_string()) return "target_modules";
    for (const char* key : {"layers_to_transform", "exclude_modules"}) {
      if (is_set(at(key))) return key;
    }
    return nullptr;
  }

  // With a selector, target_modules is left empty. The defaults are PEFT's.
  AdapterConfig config() const {
    using Names = std::vector<std::string>;
    AdapterConfig config{.base_model = get<std::string>("base_model_name_or_path", ""),
                         .revision = get<std::string>("revision", ""),
                         .rank = get<int64_t>("r", 8),
                         .alpha = get("lora_alpha", 8.0),
                         .dropout = get("lora_dropout", 0.0),
                         .rslora = get("use_rslora", false),
                         .target_modules = selector() == nullptr ? get<Names>("target_modules", {}) : Names{},
                         .modules_to_save = get<Names>("modules_to_save", {}),
                         .for_rewards = at("task_type") == "SEQ_CLS"};
    if (config.rank < 1 || at("r").is_number_float()) refuse("r", "It must be a whole number from 1.");
    if (config.dropout < 0 || config.dropout >= 1) refuse("lora_dropout", "It must be at least 0, and below 1.");
    return config;
  }

  [[noreturn]] void refuse(const std::string& key, std::string_view advice) const {
    throw InputError("{}: {} is {}. {}", origin_, key, at(key).dump(), advice);
  }

 private:
  ordered_json at(const std::string& key) const { return json_.contains(key) ? json_.at(key) : ordered_json(); }

  template <class T>
  T get(const std::string& key, const T& otherwise) const {
    try {
      return at(key).is_null() ? otherwise : at(key).get<T>();
    } catch (const ordered_json::type_error&) {
      refuse(key, "That is not the type that PEFT writes there. Correct it.");
    }
  }

  void refuse_variants() const {
    constexpr std::string_view kAdvice =
        "Only plain LoRA and rsLoRA are supported. Merge this adapter with PEFT, and use the merged model.";
    if (at("peft_type") != "LORA") refuse("peft_type", kAdvice);
    if (const auto task = get<std::string>("task_type", "CAUSAL_LM"); task != "CAUSAL_LM" && task != "SEQ_CLS") {
      refuse("task_type", "Give a CAUSAL_LM or SEQ_CLS adapter.");
    }
    if (get<std::string>("bias", "none") != "none") refuse("bias", kAdvice);
    const ordered_json init = at("init_lora_weights");
    if (init.is_string() && init != "gaussian" && init != "eva" && init != "orthogonal") {
      refuse("init_lora_weights", "That changes the base's weights. Convert the adapter to plain LoRA with PEFT.");
    }
    // It ties the modules that are saved whole, and does nothing where there are none.
    if (is_set(at("ensure_weight_tying")) && is_set(at("modules_to_save"))) refuse("ensure_weight_tying", kAdvice);
    if (is_set(at("target_parameters"))) {
      refuse("target_parameters",
             "LoRA on fused experts is not supported. Merge this adapter with PEFT, and use the merged model.");
    }
    for (const auto& [key, value] : json_.items()) {
      if (is_set(value) && std::ranges::count(kKnownKeys, key) == 0) refuse(key, kAdvice);
    }
  }

  ordered_json json_;
  std::string origin_;
};

std::string without(std::string name, std::string_view suffix) {
  if (name.ends_with(suffix)) name.resize(name.size() - suffix.size());
  return name;
}

bool names_end_of(const std::vector<std::string>& ends, const std::string& module) {
  return std::ranges::any_of(ends, [&](const std::string& end) { return ("." + module).ends_with("." + end); });
}

// A module that is saved whole takes those inside it along.
bool names_part_of(const std::vector<std::string>& parts, const std::string& tensor) {
  return std::ranges::any_of(parts, [&](const std::string& part) { return tensor.find(part + ".") != tensor.npos; });
}

fs::path weights_file_of(const fs::path& folder) {
  if (!fs::exists(folder / kAdapterWeightsFile) && fs::exists(folder / "adapter_model.bin")) {
    throw InputError(
        "{}: has adapter_model.bin, but only safetensors weights can be read. Load the adapter in PEFT, and call "
        "save_pretrained to convert it.",
        folder.string());
  }
  return folder / kAdapterWeightsFile;
}

}  // namespace

double AdapterConfig::scale() const {
  const auto divisor = static_cast<double>(rank);
  return alpha / (rslora ? std::sqrt(divisor) : divisor);
}

// Older releases of PEFT fail on a key that they do not know, so there are no more than are needed.
std::string adapter_config_text(const AdapterConfig& config) {
  const auto unless_empty = [](const auto& value) { return value.empty() ? ordered_json() : ordered_json(value); };
  ordered_json json;
  json["peft_type"] = "LORA";
  json["task_type"] = config.for_rewards ? "SEQ_CLS" : "CAUSAL_LM";
  json["base_model_name_or_path"] = config.base_model;
  json["revision"] = unless_empty(config.revision);
  json["r"] = config.rank;
  json["lora_alpha"] = config.alpha;
  if (config.alpha == std::trunc(config.alpha)) json["lora_alpha"] = static_cast<int64_t>(config.alpha);
  json["lora_dropout"] = config.dropout;
  json["use_rslora"] = config.rslora;
  json["target_modules"] = config.target_modules;
  json["modules_to_save"] = unless_empty(config.modules_to_save);
  json["bias"] = "none";
  return json.dump(2) + "\n";
}

AdapterConfig parse_adapter_config(const std::string& text, const std::string& origin) {
  const Settings settings(text, origin);
  if (const char* key = settings.selector()) settings.refuse(key, "List the modules' names in target_modules instead.");
  return settings.config();
}

struct AdapterFolder::Contents {
  Contents(const Settings& settings, const fs::path& weights) : config(settings.config()), file(weights) {
    for (const auto& [stored_name, entry] : file.entries()) add(stored_name);
    const bool lists_targets = !config.target_modules.empty();
    bool adapts = false;
    for (const auto& [name, stored_name] : stored_names) {
      if (is_lora_factor(name)) {
        const std::string module = without(without(name, kLoraASuffix), kLoraBSuffix);
        check_pair(module);
        adapts = true;
        if (names_end_of(config.target_modules, module)) continue;
        if (lists_targets) refuse(fmt::format("adapts {}, which target_modules does not name", module));
        config.target_modules.push_back(module);
      } else if (!names_part_of(config.modules_to_save, name)) {
        config.modules_to_save.push_back(name.substr(0, name.rfind('.')));
      }
    }
    if (!adapts) refuse("has no lora_A and lora_B tensors");
    if (stored_names.contains(std::string(kScoreHead) + ".weight")) config.for_rewards = true;
  }

  void add(const std::string& stored_name) {
    if (!stored_name.starts_with(kAdapterPrefix)) {
      refuse(fmt::format("has {}, which does not start with {}", stored_name, kAdapterPrefix));
    }
    std::string name = stored_name.substr(kAdapterPrefix.size());
    const bool is_factor = is_lora_factor(name);
    const bool is_whole = name.find(".lora_") == name.npos && (name.ends_with(".weight") || name.ends_with(".bias"));
    if (!is_factor && !is_whole) {
      throw InputError(
          "{}: has {}, but only LoRA on linear layers and modules saved whole are supported. Merge this adapter with "
          "PEFT, and use the merged model.",
          file.path().string(), name);
    }
    // PEFT stores the head itself, under its wrapper's name, when the head is adapted.
    constexpr std::string_view kWrapper = ".base_layer";
    if (const size_t at = name.find(kWrapper); at != name.npos) name.erase(at, kWrapper.size());
    if (!stored_names.emplace(name, stored_name).second) refuse(fmt::format("has {} twice", name));
  }

  void check_pair(const std::string& module) const {
    const std::vector<int64_t>& a = shape_of(module + std::string(kLoraASuffix));
    const std::vector<int64_t>& b = shape_of(module + std::string(kLoraBSuffix));
    if (a.size() == 2 && b.size() == 2 && a[0] == config.rank && b[1] == config.rank) return;
    refuse(fmt::format("has factors of the shapes {} and {} for {}, where r is {}", format_shape(a), format_shape(b),
                       module, config.rank));
  }

  const std::string& stored_name_of(const std::string& name) const {
    const auto found = stored_names.find(name);
    if (found == stored_names.end()) refuse(fmt::format("lacks {}", name));
    return found->second;
  }

  const std::vector<int64_t>& shape_of(const std::string& name) const {
    return file.entries().at(stored_name_of(name)).shape;
  }

  [[noreturn]] void refuse(std::string_view fault) const {
    throw InputError("{}: {}. Give an adapter as PEFT saved it, with the base model that it was trained on.",
                     file.path().string(), fault);
  }

  AdapterConfig config;
  SafetensorsFile file;
  std::map<std::string, std::string> stored_names;
};

AdapterFolder::AdapterFolder(const fs::path& folder) {
  const fs::path config = folder / kAdapterConfigFile;
  if (!is_here(config)) {
    throw InputError("{}: has no {}. Give an adapter's folder; preftune-merge makes one from a checkpoint.",
                     folder.string(), kAdapterConfigFile);
  }
  contents_ = std::make_unique<Contents>(Settings(read_file(config), config.string()), weights_file_of(folder));
}

AdapterFolder::~AdapterFolder() = default;

const AdapterConfig& AdapterFolder::config() const { return contents_->config; }

std::vector<TensorInfo> AdapterFolder::tensors() const {
  std::vector<TensorInfo> tensors;
  tensors.reserve(contents_->stored_names.size());
  for (const auto& [name, stored_name] : contents_->stored_names) tensors.push_back({name, contents_->shape_of(name)});
  return tensors;
}

void AdapterFolder::read(const TensorInfo& tensor, const Box& box, const Tensor& to) {
  const std::vector<int64_t>& shape = contents_->shape_of(tensor.name);
  if (shape != tensor.shape) {
    contents_->refuse(fmt::format("{} has the shape {}, where the model needs {}", tensor.name, format_shape(shape),
                                  format_shape(tensor.shape)));
  }
  contents_->file.read({contents_->stored_name_of(tensor.name), shape}, box, to);
}

}  // namespace preftune::hf
