#include "hf/adapter.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "base/error.h"
#include "base/files.h"
#include "base/paths.h"
#include "hf/fused_lora.h"
#include "hf/model_files.h"
#include "hf/safetensors.h"
#include "spec/model_spec.h"
#include "spec/module_targets.h"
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
     "target_parameters", "rank_pattern", "alpha_pattern",
     // Without effect, or only with a setting that is checked.
     "auto_mapping", "inference_mode", "peft_version", "runtime_config", "layers_pattern", "megatron_core",
     "qalora_group_size", "eva_config", "loftq_config", "corda_config", "ensure_weight_tying"});

constexpr std::string_view kFusedGateUp = "gate_up_proj";

bool is_set(const ordered_json& value) { return !value.empty() && value != false; }

// The settings of one adapter_config.json.
class Settings {
 public:
  Settings(const std::string& text, std::string origin) : origin_(std::move(origin)) {
    check_nesting(text, origin_);
    json_ = ordered_json::parse(text, nullptr, false);
    if (!json_.is_object()) throw InputError("{}: is not a JSON object. Download or copy it again.", origin_);
    refuse_variants();
  }

  // The key, if any, that makes target_modules more than a list of names' ends.
  const char* selector() const {
    if (at("target_modules").is_string()) return "target_modules";
    for (const char* key : {"layers_to_transform", "exclude_modules", "target_parameters"}) {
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

  // Where only one parameter of these experts is adapted: whether that is gate_up_proj. It is if the list names it
  // anywhere, unless the list has these experts' down_proj by its whole name.
  bool targets_fused_gate_up(const std::string& experts) const {
    const std::string listed = at("target_parameters").dump();
    return listed.find(kFusedGateUp) != std::string::npos &&
           listed.find('"' + experts + ".down_proj") == std::string::npos;
  }

  // With the rank and the alpha of fused gate_up_proj.
  AdapterConfig fused_gate_up_config() const {
    AdapterConfig fused = config();
    const int64_t usual = fused.rank;
    if (fused.alpha == 0) refuse("lora_alpha", "Such an adapter changes nothing. Use its base model.");
    if (is_set(at("rank_pattern"))) fused.rank = at("rank_pattern").front().get<int64_t>();
    if (is_set(at("alpha_pattern"))) fused.alpha = at("alpha_pattern").front().get<double>();
    if (fused.rank != usual && fused.rank != 2 * usual)
      refuse("rank_pattern", "The rank of gate_up_proj must be r, or twice r.");
    return fused;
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
    for (const char* key : {"rank_pattern", "alpha_pattern"}) {
      const ordered_json pattern = at(key);
      if (!is_set(pattern)) continue;
      const bool is_fused = pattern.is_object() && pattern.size() == 1 && pattern.begin().key().ends_with(kFusedGateUp);
      if (!is_fused || !is_set(at("target_parameters")) || !pattern.front().is_number() || pattern.front() < 1)
        refuse(key, kAdvice);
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

std::string module_of(const std::string& factor) { return without(without(factor, kLoraASuffix), kLoraBSuffix); }

// modules_to_save also covers a module's submodules.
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

double AdapterConfig::alpha_before_padding() const {
  const auto times = static_cast<double>(rank_padding);
  return alpha / (rslora ? std::sqrt(times) : times);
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

namespace {

struct FileTensors final : TensorSource {
  explicit FileTensors(const fs::path& path) : file(path) {}
  void read(const TensorInfo& tensor, const Box& box, const Tensor& to) override { file.read(tensor, box, to); }

  SafetensorsFile file;
};

struct UnderPeftNames final : TensorSource {
  explicit UnderPeftNames(std::unique_ptr<TensorSource> logical) : logical(std::move(logical)) {}
  void read(const TensorInfo& tensor, const Box& box, const Tensor& to) override {
    logical->read({tensor.name.substr(kAdapterPrefix.size()), tensor.shape}, box, to);
  }

  std::unique_ptr<TensorSource> logical;
};

}  // namespace

struct AdapterFolder::Contents {
  Contents(Settings given, fs::path path, std::vector<TensorInfo> tensors, std::unique_ptr<TensorSource> source)
      : settings(std::move(given)), path(std::move(path)), tensors(std::move(tensors)), source(std::move(source)) {
    index(nullptr);
  }

  // Without a map, the factors of fused experts are left out, until fit_to() supplies one.
  void index(const WeightMap* map) {
    config = settings.config();
    views.clear();
    std::map<std::string, TensorInfo> fused;
    for (const TensorInfo& stored : tensors) {
      const std::string name = checked_name(stored.name, map);
      if (is_lora_factor(name) && without(module_of(name), kPeftWrapper).ends_with(".experts")) {
        fused[name] = stored;
      } else {
        add(name, stored);
      }
    }
    for (const auto& [name, view] : views) {
      if (is_lora_factor(name)) check_pair(module_of(name));
    }
    if (map != nullptr) {
      drop_untrained_tower(*map);
      if (!fused.empty()) unpack(fused, *map);
      // The factors say what is adapted. target_modules may use the files' spelling, or a name such as down_proj that
      // matches the experts here and not in PEFT.
      if (!map->prefixes.empty() || map->fuses_adapters()) config.target_modules.clear();
    }
    list_modules(/*adapts=*/!fused.empty());
  }

  std::string checked_name(const std::string& stored_name, const WeightMap* map) const {
    if (!stored_name.starts_with(kAdapterPrefix)) {
      refuse(fmt::format("has {}, which does not start with {}", stored_name, kAdapterPrefix));
    }
    const std::string name = stored_name.substr(kAdapterPrefix.size());
    const bool is_whole = name.find(".lora_") == name.npos && (name.ends_with(".weight") || name.ends_with(".bias"));
    if (is_lora_factor(name) || is_whole) return map == nullptr ? name : map->logical_name(name);
    throw InputError(
        "{}: has {}, but only LoRA on linear layers and modules saved whole are supported. Merge this adapter with "
        "PEFT, and use the merged model.",
        path.string(), name);
  }

  void add(std::string name, const TensorInfo& stored) {
    // PEFT stores the head itself, under its wrapper's name, when the head is adapted.
    if (const size_t at = name.find(kPeftWrapper); at != name.npos) name.erase(at, kPeftWrapper.size());
    if (!views.emplace(name, FactorView::whole(stored)).second) refuse(fmt::format("has {} twice", name));
  }

  void check_pair(const std::string& module) const {
    const std::vector<int64_t>& a = view_of_tensor(module + std::string(kLoraASuffix)).shape;
    const std::vector<int64_t>& b = view_of_tensor(module + std::string(kLoraBSuffix)).shape;
    if (a.size() == 2 && b.size() == 2 && a[0] == config.rank && b[1] == config.rank) return;
    refuse(fmt::format("has factors of the shapes {} and {} for {}, where r is {}", format_shape(a), format_shape(b),
                       module, config.rank));
  }

  // In PEFT a short target such as q_proj also matches the vision tower. Training on text leaves their B at zero.
  void drop_untrained_tower(const WeightMap& map) {
    std::set<std::string> untrained;
    for (const auto& [name, view] : views) {
      if (!map.passes_through(name) || !name.ends_with(kLoraBSuffix)) continue;
      if (std::ranges::all_of(values_of(view.stored), [](float value) { return value == 0; }))
        untrained.insert(module_of(name));
    }
    std::erase_if(views, [&](const auto& view) { return untrained.contains(module_of(view.first)); });
  }

  // PEFT wraps the experts once for each parameter, and gate_up_proj's wrapper is the inner one.
  void unpack(const std::map<std::string, TensorInfo>& fused, const WeightMap& map) {
    const AdapterConfig gate_up = settings.fused_gate_up_config();
    for (const auto& [name, a] : fused) {
      const std::string module = module_of(name);
      const std::string experts = without(module, kPeftWrapper);
      const auto b = fused.find(module + std::string(kLoraBSuffix));
      if (b == fused.end() || !fused.contains(module + std::string(kLoraASuffix)))
        refuse(fmt::format("lacks a factor of {}", module));
      if (name == b->first) continue;
      const bool is_gate_up =
          module != experts || (settings.targets_fused_gate_up(experts) &&
                                !fused.contains(experts + std::string(kPeftWrapper) + std::string(kLoraASuffix)));
      const auto entry =
          std::ranges::find(map.fused_experts, is_gate_up ? kFusedGateUp : "down_proj", &FusedExperts::stored);
      if (entry == map.fused_experts.end()) refuse(fmt::format("adapts {}, but the model has no such experts", module));
      const AdapterConfig& own = is_gate_up ? gate_up : config;
      auto factors = unpack_fused_lora(experts + ".", *entry, a, b->second, own.rank,
                                       static_cast<float>(own.scale() / config.scale()));
      if (factors.empty()) {
        refuse(fmt::format("has factors of the shapes {} and {} for {}, where the rank is {}", format_shape(a.shape),
                           format_shape(b->second.shape), module, own.rank));
      }
      views.merge(factors);
    }
    config.rank_padding = gate_up.rank / config.rank;
    config.rank = gate_up.rank;
    config.alpha *= config.rslora ? std::sqrt(config.rank_padding) : static_cast<double>(config.rank_padding);
    for (auto& [name, view] : views) {
      if (is_lora_factor(name)) view.shape[name.ends_with(kLoraASuffix) ? 0 : 1] = config.rank;
    }
  }

  void list_modules(bool adapts) {
    const spec::ModuleTargets listed(config.target_modules);
    for (const auto& [name, view] : views) {
      if (name.ends_with(kLoraASuffix)) {
        adapts = true;
        if (listed.match(module_of(name))) continue;
        if (!listed.empty()) refuse(fmt::format("adapts {}, which target_modules does not name", module_of(name)));
        config.target_modules.push_back(module_of(name));
      } else if (!is_lora_factor(name) && !names_part_of(config.modules_to_save, name)) {
        config.modules_to_save.push_back(name.substr(0, name.rfind('.')));
      }
    }
    if (!adapts) refuse("has no lora_A and lora_B tensors");
    if (views.contains(std::string(spec::kScoreHead) + ".weight")) config.for_rewards = true;
  }

  const FactorView& view_of_tensor(const std::string& name) const {
    const auto found = views.find(name);
    if (found == views.end()) refuse(fmt::format("lacks {}", name));
    return found->second;
  }

  // Each expert's factors are spread over a stored matrix, so the last few of those are kept.
  const std::vector<float>& values_of(const TensorInfo& stored) {
    constexpr size_t kKept = 4;
    if (!recent.contains(stored.name)) {
      if (recent.size() == kKept) recent.clear();
      std::vector<float> values(whole(stored).size());
      source->read(stored, whole(stored), view_of(values).reshaped(stored.rows(), stored.cols()));
      recent[stored.name] = std::move(values);
    }
    return recent[stored.name];
  }

  [[noreturn]] void refuse(std::string_view fault) const {
    throw InputError("{}: {}. Give an adapter as PEFT saved it, with the base model that it was trained on.",
                     path.string(), fault);
  }

  Settings settings;
  fs::path path;
  std::vector<TensorInfo> tensors;  // As PEFT names them.
  std::unique_ptr<TensorSource> source;
  AdapterConfig config;
  std::map<std::string, FactorView> views;
  std::map<std::string, std::vector<float>> recent;
};

AdapterFolder::AdapterFolder(const fs::path& folder) {
  const fs::path config = folder / kAdapterConfigFile;
  if (!is_here(config)) {
    throw InputError("{}: has no {}. Give an adapter's folder; preftune-merge makes one from a checkpoint.",
                     folder.string(), kAdapterConfigFile);
  }
  Settings settings(read_file(config), config.string());
  auto weights = std::make_unique<FileTensors>(weights_file_of(folder));
  std::vector<TensorInfo> tensors;
  for (const auto& [name, entry] : weights->file.entries()) tensors.push_back({name, entry.shape});
  const fs::path path = weights->file.path();
  contents_ = std::make_unique<Contents>(std::move(settings), path, std::move(tensors), std::move(weights));
}

AdapterFolder::AdapterFolder(const fs::path& folder, std::vector<TensorInfo> tensors,
                             std::unique_ptr<TensorSource> source) {
  const fs::path config = folder / kAdapterConfigFile;
  for (TensorInfo& tensor : tensors) tensor.name.insert(0, kAdapterPrefix);
  contents_ = std::make_unique<Contents>(Settings(read_file(config), config.string()), folder, std::move(tensors),
                                         std::make_unique<UnderPeftNames>(std::move(source)));
}

AdapterFolder::~AdapterFolder() = default;

void AdapterFolder::fit_to(const WeightMap& map) { contents_->index(&map); }

const AdapterConfig& AdapterFolder::config() const { return contents_->config; }

std::vector<TensorInfo> AdapterFolder::tensors() const {
  std::vector<TensorInfo> tensors;
  tensors.reserve(contents_->views.size());
  for (const auto& [name, view] : contents_->views) tensors.push_back({name, view.shape});
  return tensors;
}

void AdapterFolder::read(const TensorInfo& tensor, const Box& box, const Tensor& to) {
  const FactorView& view = contents_->view_of_tensor(tensor.name);
  const std::vector<int64_t>& shape = view.shape;
  if (shape != tensor.shape) {
    contents_->refuse(fmt::format("{} has the shape {}, where the model needs {}", tensor.name, format_shape(shape),
                                  format_shape(tensor.shape)));
  }
  if (view.is_whole()) return contents_->source->read(view.stored, box, to);
  require_box(tensor, box, to);
  if (box.size() > 0) view.read(contents_->values_of(view.stored), box, to);
}

}  // namespace preftune::hf
