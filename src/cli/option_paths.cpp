#include "cli/option_paths.h"

#include "cli/entry.h"

namespace preftune::cli {
namespace {

bool names_a_path(std::string_view option) {
  return option.ends_with("_path") || option.ends_with("_dir") || option.ends_with("dataset_name") ||
         option.ends_with("data_files") || option.ends_with("chat_template") || option == "resume_from_checkpoint" ||
         option == "answers_file";
}

// A list of one may stand for its item.
void change_all(YamlValue& value, const PathChange& change) {
  if (value.is_scalar()) value.text = change(value.text);
  for (YamlValue& item : value.items) change_all(item, change);
}

}  // namespace

YamlValue with_paths_changed(std::string_view option, YamlValue value, const PathChange& change) {
  if (names_a_path(option)) change_all(value, change);
  if (!is_listed("datasets eval_datasets", option)) return value;
  for (YamlValue& source : value.items) {
    for (YamlValue& item : source.items) {
      if (item.key == "path" || item.key == "data_files") change_all(item, change);
    }
  }
  return value;
}

}  // namespace preftune::cli
