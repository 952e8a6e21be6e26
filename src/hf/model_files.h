// The small files of a Hugging Face model folder: everything but the weights. They travel unchanged from the input
// model, through checkpoints, to the tuned one.
#pragma once

#include <array>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace preftune::hf {

using ModelFiles = std::map<std::string, std::string>;  // From a name, such as "config.json", to the file's bytes.

inline constexpr const char* kConfigFile = "config.json";
inline constexpr const char* kGenerationFile = "generation_config.json";
inline constexpr const char* kTokenizerFile = "tokenizer.json";
inline constexpr const char* kTokenizerConfigFile = "tokenizer_config.json";
inline constexpr const char* kSpecialTokensFile = "special_tokens_map.json";
inline constexpr const char* kTemplateFile = "chat_template.jinja";
inline constexpr const char* kJsonTemplateFile = "chat_template.json";  // Its older form.
// Beside a vision tower.
inline constexpr const char* kProcessorFile = "processor_config.json";
inline constexpr const char* kImageProcessorFile = "preprocessor_config.json";
inline constexpr const char* kVideoProcessorFile = "video_preprocessor_config.json";

inline constexpr std::array kModelFileNames{
    kConfigFile,         kGenerationFile, kTokenizerFile,      kTokenizerConfigFile, kSpecialTokensFile,
    "added_tokens.json", kTemplateFile,   kJsonTemplateFile,   "tokenizer.model",    "vocab.json",
    "merges.txt",        kProcessorFile,  kImageProcessorFile, kVideoProcessorFile};

// True for kModelFileNames, and for the named templates in additional_chat_templates/.
bool is_model_file(std::string_view name);

// The names of those that `folder` holds.
std::vector<std::string> list_model_files(const std::filesystem::path& folder);

// Throws InputError, which names `origin`, if the JSON text is nested too deeply to be parsed safely.
void check_nesting(std::string_view text, const std::string& origin);

// Both throw InputError if the folder or its config.json is missing.
std::string read_config_file(const std::filesystem::path& folder);
ModelFiles read_model_files(const std::filesystem::path& folder);

// Takes the tokenizer's files from another folder. If a vocabulary is among them they replace the old ones as a whole,
// so that none of those contradicts it.
void adopt_tokenizer(ModelFiles& files, const std::filesystem::path& folder);

void write_model_files(const std::filesystem::path& folder, const ModelFiles& files);

}  // namespace preftune::hf
