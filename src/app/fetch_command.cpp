#include "app/commands.h"
#include "base/output.h"
#include "data/files/sources.h"
#include "hf/resolve_model.h"

namespace preftune::app {
namespace {

std::filesystem::path fetch_rows(const cli::Options& options, const std::string& name) {
  const std::string revision = options.text("dataset_revision");
  if (!revision.empty() && options.changed("model_revision")) {
    options.refuse("model_revision", "but dataset_revision names the revision too. Keep one of the two.");
  }
  const auto source = [&](const char* split_key) {
    return data::DataSource{name, options.text(split_key), split_key, options.text("dataset_config"),
                            revision.empty() ? options.text("model_revision") : revision};
  };
  return data::fetch_dataset(source("dataset_train_split"), source("dataset_test_split"),
                             options.changed("dataset_test_split"));
}

}  // namespace

void run_fetch(const parallel::World& world, const cli::Options& options, const std::string& name) {
  world.on_first_rank([&] {
    if (options.boolean("dataset")) return print_result(fetch_rows(options, name).string());
    for (const char* key : {"dataset_config", "dataset_revision", "dataset_train_split", "dataset_test_split"}) {
      if (options.changed(key)) options.refuse(key, "but a model is being fetched. Add --dataset.");
    }
    print_result(hf::fetch_model(name, options.text("model_revision")).string());
  });
}

}  // namespace preftune::app
