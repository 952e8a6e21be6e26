#include "hf/expert_fuser.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>

#include "base/error.h"
#include "hf/adapter.h"
#include "spec/module_targets.h"
#include "tensor/boxes.h"

namespace preftune::hf {
namespace {

// The parts of a name such as "model.layers.0.mlp.experts" "." 7 "." "down_proj" ".weight".
struct ExpertName {
  std::string experts;
  int64_t number = 0;
  const FusedExperts* layout = nullptr;
  int64_t part = 0;
  std::string suffix;

  int64_t parts() const { return std::ssize(layout->parts); }
  int64_t member() const { return number * parts() + part; }
  std::string parameter() const { return experts + "." + layout->stored; }
};

// Nothing for a name that is not an expert's, or if the map does not write such a tensor fused. A module's name
// counts as its adapter's.
std::optional<ExpertName> parse_name(const std::string& name, const WeightMap& map) {
  constexpr std::string_view kExperts = ".experts.";
  const size_t at = name.find(kExperts);
  if (!map.fuses_adapters() || at == std::string::npos) return std::nullopt;
  ExpertName parsed{name.substr(0, at + kExperts.size() - 1)};
  const char* end = name.data() + name.size();
  const auto [next, error] = std::from_chars(name.data() + at + kExperts.size(), end, parsed.number);
  const std::string_view rest(next, end);
  for (const FusedExperts& layout : map.fused_experts) {
    const auto part =
        std::ranges::find_if(layout.parts, [&](const std::string& one) { return rest.starts_with("." + one); });
    if (error != std::errc() || part == layout.parts.end()) continue;
    parsed.layout = &layout;
    parsed.part = part - layout.parts.begin();
    parsed.suffix = rest.substr(1 + part->size());
    const bool of_adapter = parsed.suffix.empty() || is_lora_factor(parsed.suffix);
    if (of_adapter || map.written_fused == WeightMap::WrittenFused::kModelsAndAdapters) return parsed;
  }
  return std::nullopt;
}

}  // namespace

std::vector<TensorInfo> in_writing_order(std::vector<TensorInfo> tensors, const WeightMap& map) {
  if (!map.fuses_adapters()) return tensors;
  std::multimap<std::pair<std::string, int64_t>, TensorInfo> sorted;
  for (const TensorInfo& tensor : tensors) {
    const std::optional<ExpertName> name = parse_name(tensor.name, map);
    sorted.emplace(
        name ? std::pair(name->parameter() + name->suffix, name->member()) : std::pair(tensor.name, int64_t{0}),
        tensor);
  }
  tensors.clear();
  for (auto& [key, tensor] : sorted) tensors.push_back(std::move(tensor));
  return tensors;
}

TensorInfo ExpertFuser::Target::info() const {
  const int64_t rows = first.rows();
  const int64_t cols = first.cols();
  switch (kind) {
    case Kind::kWeight:
      return {name, {experts(), transposed ? cols : rows, transposed ? rows : cols}};
    case Kind::kBias:
      return {name, {experts(), cols}};
    case Kind::kLoraA:
      return {name, {members * rows, cols}};
    case Kind::kLoraB:
      return {name, {parts * rows, cols * members}};
    case Kind::kPlain:
      break;
  }
  return first;
}

ExpertFuser::ExpertFuser(const std::vector<TensorInfo>& tensors, const WeightMap& map) {
  std::set<std::string> names;
  for (const TensorInfo& tensor : tensors) names.insert(tensor.name);
  for (const TensorInfo& tensor : tensors) {
    const std::optional<ExpertName> name = parse_name(tensor.name, map);
    if (!name) {
      targets_.push_back({.first = tensor});
      if (!tensor.name.ends_with(kLoraASuffix)) continue;
      const std::string module = tensor.name.substr(0, tensor.name.size() - kLoraASuffix.size());
      if (map.fuses_adapters() && !map.router.empty() && module.ends_with(map.router)) {
        parameters_.push_back(module + ".weight");
      } else {
        modules_.push_back(module);
      }
      continue;
    }
    if (name->member() > 0) {
      require(
          !targets_.empty() && targets_.back().members == name->member() && targets_.back().first.shape == tensor.shape,
          "the experts of a fused tensor come in order, and have one shape");
      ++targets_.back().members;
      continue;
    }
    Target& target = targets_.emplace_back(Target{name->parameter(), Kind::kWeight, tensor, 1, name->parts(),
                                                  name->layout->transposed, name->layout->interleaved});
    if (name->suffix == ".bias") {
      target.kind = Kind::kBias;
      target.name += kFusedBiasSuffix;
    } else if (is_lora_factor(name->suffix)) {
      target.kind = name->suffix == kLoraASuffix ? Kind::kLoraA : Kind::kLoraB;
      // PEFT wraps the experts once for each parameter, and down_proj's wrapper is the outer one.
      const bool is_inner =
          name->layout->stored != "down_proj" && names.contains(name->experts + ".0.down_proj" + name->suffix);
      target.name = name->experts + std::string(is_inner ? kPeftWrapper : "") + name->suffix;
      if (target.kind == Kind::kLoraA) parameters_.push_back(name->parameter());
      if (target.parts > 1) widened_ = *name->layout;
    }
  }
}

std::vector<TensorInfo> ExpertFuser::written() const {
  std::vector<TensorInfo> tensors;
  tensors.reserve(targets_.size());
  for (const Target& target : targets_) tensors.push_back(target.info());
  return tensors;
}

void ExpertFuser::place(const Target& target, const Tensor& rows) {
  const int64_t height = target.first.rows();
  const int64_t width = rows.cols;
  if (target.kind != Kind::kLoraB) {
    held_.resize(height * width);
  } else if (member_ == 0 && row_ == 0) {
    held_.assign(whole(target.info()).size(), 0);
  }
  const int64_t part = member_ % target.parts;
  const int64_t experts = target.experts();
  std::vector<float> line(width);
  for (int64_t row = 0; row < rows.rows; ++row) {
    convert_on_host(view_of(line), rows.slice_rows({row, row + 1}));
    if (target.kind == Kind::kBias) {
      for (int64_t i = 0; i < width; ++i) held_[stored_output(i, width, target.interleaved)] = line[i];
      continue;
    }
    const int64_t output = stored_output(row_ + row, height, target.interleaved);
    const auto [first, step] =
        target.kind == Kind::kLoraB
            ? std::pair(((part * height + output) * target.parts + part) * width * experts + member_ / target.parts,
                        experts)
        : target.transposed ? std::pair(output, height)
                            : std::pair(output * width, int64_t{1});
    for (int64_t i = 0; i < width; ++i) held_[first + i * step] = line[i];
  }
}

void ExpertFuser::append(const Tensor& rows, const std::function<void(const Tensor&)>& write) {
  require(target_ < targets_.size() && rows.cols == targets_[target_].first.cols() &&
              row_ + rows.rows <= targets_[target_].first.rows(),
          "the rows continue the current tensor");
  const Target& target = targets_[target_];
  const bool as_it_comes = target.kind == Kind::kPlain || target.kind == Kind::kLoraA;
  if (as_it_comes) {
    write(rows);
  } else {
    place(target, rows);
  }
  row_ += rows.rows;
  if (row_ < target.first.rows()) return;
  row_ = 0;
  member_ = (member_ + 1) % target.members;
  if (member_ == 0) ++target_;
  if (as_it_comes || (target.kind == Kind::kLoraB && member_ > 0)) return;
  const int64_t cols = target.info().cols();
  write(view_of(held_).reshaped(std::ssize(held_) / cols, cols));
}

std::string ExpertFuser::adapter_config(const std::string& text) const {
  if (parameters_.empty()) return text;
  nlohmann::ordered_json config = nlohmann::ordered_json::parse(text);
  auto targets = config.at("target_modules").get<std::vector<std::string>>();
  std::erase_if(targets, [&](const std::string& entry) {
    const spec::ModuleTargets target{entry};
    return std::ranges::none_of(modules_, [&](const std::string& module) { return target.match(module); });
  });
  config["target_modules"] = targets;
  config["target_parameters"] = parameters_;
  if (widened_) {
    const std::string key = R"(.*\.)" + widened_->stored;
    const auto parts = static_cast<double>(widened_->parts.size());
    config["rank_pattern"][key] = config.at("r").get<int64_t>() * std::ssize(widened_->parts);
    config["alpha_pattern"][key] =
        config.at("lora_alpha").get<double>() * (config.at("use_rslora") == true ? std::sqrt(parts) : parts);
  }
  return config.dump(2) + "\n";
}

void check_adapts_whole_layers(const std::vector<std::string>& adapted, const spec::ModelSpec& model,
                               const WeightMap& map) {
  const std::set<std::string> modules(adapted.begin(), adapted.end());
  std::set<std::string> parameters;
  for (const std::string& module : adapted) {
    if (const std::optional<ExpertName> name = parse_name(module, map)) parameters.insert(name->parameter());
  }
  for (const spec::LinearModule& module : model.linear_modules()) {
    const std::optional<ExpertName> name = parse_name(module.name, map);
    if (!name || !parameters.contains(name->parameter()) || modules.contains(module.name)) continue;
    throw InputError(
        "lora_target_modules: takes some of the experts in {}, but not {}. PEFT adapts all of a layer's experts in a "
        "{} model, or none. Name them all, as {} does.",
        name->parameter(), module.name, model.family, name->layout->stored);
  }
}

}  // namespace preftune::hf
