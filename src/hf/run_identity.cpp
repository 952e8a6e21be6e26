#include "hf/run_identity.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>
#include <sstream>

namespace preftune::hf {
namespace {

constexpr std::string_view kIdentityPrefix = "run.";

// The first release's note for each model, and the role that it has now.
constexpr auto kFirstReleaseModels = std::to_array<std::pair<const char*, const char*>>(
    {{"base_model", kBaseModel}, {"reference_model", kReferenceModel}, {"reward_model_path", kRewardModel}});

// What a user is told of an entry whose value is a hash.
constexpr auto kHashedEntries = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"dataset",
     "other rows (their contents or order, dataset_name, the tokenizer, the chat template or a length limit)"},
    {"dataset.mismatched", "other mismatched rows for KTO (the rows, max_length or global_batch_size differs)"},
    {"eval_dataset", "another eval set (its contents, eval_dataset_name, dataset_test_split or eval_fraction)"},
    {"tokenizer", "another tokenizer or chat template, or other EOS tokens"},
    {"base_model", "another base_model (model_name_or_path has other weights)"},
    {"base_model.adapter", "another starting adapter (lora_model_dir, or the adapter that model_name_or_path names)"},
    {"reference_model", "another reference_model (ref_model_name_or_path has other weights)"},
    {"reference_model.adapter", "another adapter on the reference_model (ref_model_name_or_path)"},
    {"reward_model", "another reward_model (reward_model_path has other weights)"},
    {"reward_model.adapter", "another adapter on the reward_model (reward_model_path)"},
    {"reward_model.tokenizer", "another tokenizer or chat template for the reward_model"},
    {"teacher", "another teacher (teacher_model_name_or_path has other weights)"},
    {"teacher.adapter", "another adapter on the teacher (teacher_model_name_or_path)"},
});

std::string differing_keys(const std::string& then_text, const std::string& now_text) {
  const nlohmann::json then = nlohmann::json::parse(then_text, nullptr, false);
  const nlohmann::json now = nlohmann::json::parse(now_text, nullptr, false);
  if (!then.is_object() || !now.is_object()) return "its content";
  std::set<std::string> keys;
  for (const nlohmann::json* config : {&then, &now}) {
    for (const auto& item : config->items()) keys.insert(item.key());
  }
  const auto shown = [](const nlohmann::json& config, const std::string& key) {
    return config.contains(key) ? config.at(key).dump() : "unset";
  };
  std::vector<std::string> found;
  for (const std::string& key : keys) {
    if (shown(then, key) != shown(now, key))
      found.push_back(fmt::format("{} {:.200}, not {:.200}", key, shown(then, key), shown(now, key)));
  }
  return fmt::to_string(fmt::join(found, "; "));
}

std::string differing_files(const std::string& then, const std::string& now) {
  const auto lines_of = [](const std::string& text) {
    std::set<std::string> lines;
    std::istringstream stream(text);
    for (std::string line; std::getline(stream, line);) lines.insert(line);
    return lines;
  };
  std::vector<std::string> lines;
  std::ranges::set_symmetric_difference(lines_of(then), lines_of(now), std::back_inserter(lines));
  std::set<std::string> names;
  for (const std::string& line : lines) names.insert(line.substr(line.find(' ') + 1));
  return fmt::to_string(fmt::join(names, ", "));
}

std::string describe_change(std::string name, const std::string& then, const std::string& now) {
  const auto strip = [&](std::string_view ending) {
    const bool has_ending = name.ends_with(ending);
    if (has_ending) name.resize(name.size() - ending.size());
    return has_ending;
  };
  if (strip(kConfigOf)) return fmt::format("another config.json in the {} ({})", name, differing_keys(then, now));
  if (strip(kFilesOf)) return fmt::format("another version of {} ({:.400})", name, differing_files(then, now));
  if (strip(kQuantizationOf)) {
    return fmt::format("the {}'s quantization {:?}, not {:?} (load_in_4bit, bnb_4bit_use_double_quant, load_in_8bit)",
                       name, then, now);
  }
  if (name == "adapter" && then.empty()) return "no adapter, not a LoRA adapter (use_peft)";
  if (name == "adapter" && now.empty()) return "a LoRA adapter, not full training (use_peft)";
  strip(kSampleOf);
  for (const auto& [hashed, description] : kHashedEntries) {
    if (hashed == name) return std::string(description);
  }
  return fmt::format("{} {:?}, not {:?}", name, then, now);
}

// So that 10000 and 10000.0 are one value.
void make_whole_numbers_integers(nlohmann::json& value) {
  if (value.is_structured()) {
    for (nlohmann::json& item : value) make_whole_numbers_integers(item);
  } else if (value.is_number_float()) {
    const auto number = value.get<double>();
    if (std::abs(number) < 1e15 && number == std::trunc(number)) value = static_cast<int64_t>(number);
  }
}

// In the order of WeightFormat.
constexpr std::array kQuantizations{"none", "nf4", "double nf4", "int8", "mxfp4"};

}  // namespace

const char* quantization_of(WeightFormat format) { return kQuantizations.at(static_cast<size_t>(format)); }

WeightFormat format_named(std::string_view quantization) {
  const auto* found = std::ranges::find(kQuantizations, quantization);
  return found == kQuantizations.end() ? WeightFormat::kFloat
                                       : static_cast<WeightFormat>(found - kQuantizations.begin());
}

RunIdentity RunIdentity::of_notes(const std::map<std::string, std::string>& notes) {
  RunIdentity identity;
  for (const auto& [name, value] : notes) {
    if (name.starts_with(kIdentityPrefix)) identity.entries[name.substr(kIdentityPrefix.size())] = value;
  }
  for (const auto& [note, role] : kFirstReleaseModels) {
    if (!notes.contains(note)) continue;
    const std::string& value = notes.at(note);  // "0123456789abcdef in double NF4"
    identity.entries[std::string(role) + kSampleOf] = value.substr(0, value.find_first_of(" \n"));
    if (value.empty()) continue;
    const auto says = [&](const char* words) { return value.find(words) != std::string::npos; };
    identity.entries[std::string(role) + kQuantizationOf] = quantization_of(says("double") ? WeightFormat::kNf4Double
                                                                            : says("NF4")  ? WeightFormat::kNf4
                                                                                           : WeightFormat::kFloat);
  }
  return identity;
}

std::map<std::string, std::string> RunIdentity::notes() const {
  std::map<std::string, std::string> notes;
  for (const auto& [name, value] : entries) notes[std::string(kIdentityPrefix) + name] = value;
  return notes;
}

std::vector<IdentityChange> RunIdentity::changes_to(const RunIdentity& now) const {
  std::vector<IdentityChange> changes;
  for (const auto& [name, then] : entries) {
    if (now.has(name) && now.text(name) != then) changes.push_back({name, describe_change(name, then, now.text(name))});
  }
  // Another objective brings other defaults, so it is the cause of what follows it.
  const auto objective = std::ranges::find(changes, "objective", &IdentityChange::name);
  if (objective != changes.end()) std::rotate(changes.begin(), objective, objective + 1);
  return changes;
}

std::string describe(const std::vector<IdentityChange>& changes) {
  std::string text;
  for (const IdentityChange& change : changes) text += (text.empty() ? "" : ", and with ") + change.description;
  return text;
}

std::string canonical_config(const std::string& text) {
  nlohmann::json config = nlohmann::json::parse(text, nullptr, false);
  if (!config.is_object()) return text;
  for (const char* key :
       {"_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache", "bos_token_id", "eos_token_id"}) {
    config.erase(key);
  }
  make_whole_numbers_integers(config);
  return config.dump();
}

}  // namespace preftune::hf
