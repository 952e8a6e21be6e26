#include "hf/model_files.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"
#include "base/paths.h"
#include "hf/adapter.h"
#include "io/file.h"
#include "text/json_input.h"
#include "text/tokenizer_config.h"

namespace preftune::hf {
namespace fs = std::filesystem;
namespace {

constexpr std::string_view kTemplatesFolder = "additional_chat_templates/";

void check_is_model(const fs::path& folder) {
  if (!is_folder(folder)) {
    throw InputError("{}: is not a folder. Give the folder that holds the model's config.json.", folder.string());
  }
  if (is_in_its_folder(folder / kConfigFile)) return;
  if (is_here(folder / "manifest.json")) {
    throw InputError(
        "{}: is a checkpoint, which only eval, generate and score take as their model. Give its run's output_dir, or "
        "run "
        "preftune-merge on it. To resume, give it as resume_from_checkpoint.",
        folder.string());
  }
  throw InputError("{}: has no config.json. Give a Hugging Face model folder.", folder.string());
}

// FP8 weights are widened as they are read, so all that follows sees a model that is not quantised.
std::string without_fp8(const std::string& text) {
  nlohmann::ordered_json config = nlohmann::ordered_json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!config.contains("quantization_config")) return text;
  const nlohmann::ordered_json& scheme = config["quantization_config"];
  if (!scheme.contains("quant_method") || scheme["quant_method"] != "fp8") return text;
  config.erase("quantization_config");
  return config.dump(2) + "\n";
}

std::string read_model_file(const fs::path& path) {
  std::string bytes =
      text::read_file_of_at_most(path, text::kMaxTokenizerFileBytes);  // The tokenizer's files are the largest.
  if (path.extension() == ".json") check_nesting(bytes, path.string());
  return path.filename() == kConfigFile ? without_fp8(bytes) : bytes;
}

bool describes_the_network(const std::string& name) {
  return name == kConfigFile || name == kGenerationFile || name == kAdapterConfigFile || name == kProcessorFile ||
         name == kImageProcessorFile || name == kVideoProcessorFile;
}

bool is_vocabulary(const std::string& name) {
  return name == kTokenizerFile || name == "tokenizer.model" || name == "vocab.json";
}

}  // namespace

void check_nesting(std::string_view text, const std::string& origin) {
  try {
    text::check_json_depth(text);
  } catch (const InputError& failure) {
    throw InputError("{}: is {}. Download or copy it again.", origin, failure.what());
  }
}

bool is_model_file(std::string_view name) {
  if (!name.starts_with(kTemplatesFolder)) return std::ranges::count(kModelFileNames, name) > 0;
  return name.ends_with(".jinja") && io::is_plain_name(name.substr(kTemplatesFolder.size()));
}

std::vector<std::string> list_model_files(const fs::path& folder) {
  std::vector<std::string> names;
  for (const char* name : kModelFileNames) {
    if (is_in_its_folder(folder / name)) names.emplace_back(name);
  }
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder / kTemplatesFolder, absent)) {
    std::string name = std::string(kTemplatesFolder) + entry.path().filename().string();
    if (is_model_file(name)) names.push_back(std::move(name));
  }
  return names;
}

std::string read_config_file(const fs::path& folder) {
  check_is_model(folder);
  return read_model_file(folder / kConfigFile);
}

ModelFiles read_model_files(const fs::path& folder) {
  check_is_model(folder);
  ModelFiles files;
  for (const std::string& name : list_model_files(folder)) files[name] = read_model_file(folder / name);
  return files;
}

void adopt_tokenizer(ModelFiles& files, const fs::path& folder) {
  const std::vector<std::string> names = list_model_files(folder);
  if (std::ranges::any_of(names, is_vocabulary)) {
    std::erase_if(files, [](const auto& file) { return !describes_the_network(file.first); });
  }
  for (const std::string& name : names) {
    if (!describes_the_network(name)) files[name] = read_model_file(folder / name);
  }
}

void write_model_files(const fs::path& folder, const ModelFiles& files) {
  for (const auto& [name, bytes] : files) {
    require(io::is_inner_path(name), "a model's file lies inside its folder");
    io::make_folder((folder / name).parent_path());
    write_file(folder / name, bytes);
  }
}

}  // namespace preftune::hf
