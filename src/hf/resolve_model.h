// Models by their Hugging Face names, through the cache that huggingface_hub also uses. A wrong name or a missing
// permission is an InputError, and a failed download an Error. An empty revision means "main".
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace preftune::hf {

// A repository may hold an adapter in place of a model. Its config is then adapter_config.json.
enum class ModelParts { kConfig, kTokenizer /* and the config */, kAll };

// Asks the hub what the revision is now, downloads what the cache lacks, and returns the snapshot's folder.
std::filesystem::path fetch_model(const std::string& name, const std::string& revision);

// A folder, or a cached snapshot that holds `parts`. Never uses the network.
std::optional<std::filesystem::path> find_model(const std::string& name_or_path, ModelParts parts);

// A folder as it is. Else the snapshot of the commit for which the revision stands now, with what it lacked of `parts`
// downloaded. Where the hub cannot be asked, the cached snapshot, if it is known to hold them all.
std::filesystem::path resolve_model(const std::string& name_or_path, const std::string& revision, ModelParts parts);

}  // namespace preftune::hf
