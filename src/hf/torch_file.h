// A state_dict as torch.save writes it: a pickle that describes each tensor as a view of a storage, and the storages'
// bytes. They are members of a zip archive or, as before PyTorch 1.6, follow each other in the file.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "hf/stored_tensor.h"

namespace preftune::hf {

// Checks that each tensor lies inside its storage, and reads no values. Throws InputError.
std::map<std::string, StoredTensor> list_torch_tensors(const std::filesystem::path& path);

}  // namespace preftune::hf
