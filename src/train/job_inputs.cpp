#include "train/job_inputs.h"

#include "base/error.h"
#include "base/paths.h"
#include "data/files/data_folder.h"
#include "data/files/sources.h"

namespace preftune::train {
namespace {

// A data set on the hub lies in the hub's cache.
bool may_be_local(const data::DataSource& source) {
  return is_here(source.name) || data::is_glob(source.name) ||
         (!source.data_files.empty() && source.name.find('/') == std::string::npos);
}

std::vector<data::SlicedFiles> slices_if_any(const data::DataSource& source) {
  try {
    return may_be_local(source) ? data::find_files(source).slices : std::vector<data::SlicedFiles>{};
  } catch (const InputError&) {
    return {};  // Whoever reads the rows reports that.
  }
}

}  // namespace

std::vector<std::filesystem::path> inputs_of(const load::ModelSource& source) {
  std::vector<std::filesystem::path> folders{source.folder, source.tokenizer_folder};
  if (!source.adapter_folder.empty()) folders.push_back(source.adapter_folder);
  return folders;
}

std::vector<std::filesystem::path> files_named_by(const JobSettings& settings) {
  std::vector<std::filesystem::path> files;
  for (const auto* sources : {&settings.data.training, &settings.data.held_out}) {
    for (const data::DataSource& source : *sources) {
      for (const data::SlicedFiles& slice : slices_if_any(source))
        files.insert(files.end(), slice.files.begin(), slice.files.end());
    }
  }
  if (is_here(settings.model.chat_template)) files.push_back(settings.model.chat_template);
  if (settings.online && is_here(settings.online->rewards.model_chat_template))
    files.push_back(settings.online->rewards.model_chat_template);
  return files;
}

}  // namespace preftune::train
