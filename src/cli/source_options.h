// The options that say where a job's rows lie, and what their columns are called.
#pragma once

#include <string_view>
#include <vector>

#include "cli/options.h"
#include "data/settings.h"

namespace preftune::cli {

// Of an entry of `datasets`. Where it lacks one, the option dataset_KEY holds, if there is such an option.
inline constexpr std::string_view kSourceKeys =
    "path split weight config revision data_files select_columns columns formats roles role_field content_field "
    "as_messages drop_system_message";

std::vector<data::DataSource> training_sources(const Options& options);
std::vector<data::DataSource> held_out_sources(const Options& options);
// For Options::set_test_splits(). It looks at the files, which perhaps only the first rank sees.
std::vector<bool> find_test_splits(const Options& options);

// Throws InputError unless dataset_name or datasets is set.
void require_training_sources(const Options& options);

}  // namespace preftune::cli
