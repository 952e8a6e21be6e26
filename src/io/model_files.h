// The small files of a Hugging Face model folder: everything but the weights. They travel unchanged from the input
// model, through checkpoints, to the tuned one.
#pragma once

#include <array>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace preftune {

using ModelFiles = std::map<std::string, std::string>;  // From a name, such as "config.json", to the file's bytes.

inline constexpr const char* kConfigFile = "config.json";

inline constexpr std::array kModelFileNames{kConfigFile,
                                            "generation_config.json",
                                            "tokenizer.json",
                                            "tokenizer_config.json",
                                            "special_tokens_map.json",
                                            "added_tokens.json",
                                            "chat_template.jinja",
                                            "tokenizer.model",
                                            "vocab.json",
                                            "merges.txt"};

// True for kModelFileNames, and for the named templates in additional_chat_templates/.
bool is_model_file(std::string_view name);

// The names of those that `folder` holds.
std::vector<std::string> list_model_files(const std::filesystem::path& folder);

// Throws InputError if the folder or its config.json is missing.
ModelFiles read_model_files(const std::filesystem::path& folder);

void write_model_files(const std::filesystem::path& folder, const ModelFiles& files);

}  // namespace preftune
