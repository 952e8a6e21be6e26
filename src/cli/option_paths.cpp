#include "cli/option_paths.h"

#include "base/home_folder.h"
#include "cli/entry.h"

namespace preftune::cli {
namespace {

bool names_a_path(std::string_view option) {
  return option.ends_with("_path") || option.ends_with("_dir") || option.ends_with("dataset_name") ||
         option.ends_with("chat_template") || option == "resume_from_checkpoint" || option == "answers_file";
}

// A list of one may stand for its item.
void expand_home_in(YamlValue& value) {
  if (value.is_scalar()) value.text = expand_home(value.text);
  for (YamlValue& item : value.items) expand_home_in(item);
}

}  // namespace

YamlValue with_home_expanded(std::string_view option, YamlValue value) {
  if (names_a_path(option)) expand_home_in(value);
  if (!is_listed("datasets eval_datasets", option)) return value;
  for (YamlValue& source : value.items) {
    for (YamlValue& item : source.items) {
      if (item.key == "path") expand_home_in(item);
    }
  }
  return value;
}

}  // namespace preftune::cli
