// The `preftune-merge` program: one process, with no GPU and no MPI.
#include "app/command_line.h"
#include "app/exit_status.h"
#include "app/help.h"
#include "app/read_settings.h"
#include "base/log.h"
#include "base/output.h"
#include "io/merge.h"
#include "io/model_weights.h"

namespace preftune {
namespace {

constexpr const char* kUsage = "CHECKPOINT OUT [--save_dtype TYPE], or CHECKPOINT --check";

void merge(const std::vector<std::string>& arguments) {
  if (asks_for_help(arguments)) {
    print_result(fmt::format("preftune-merge {}\n\nTurns a sharded checkpoint into a Hugging Face folder.\n{}", kUsage,
                             options_help(kMerge)),
                 "");
    return;
  }
  const CommandLine line(kMerge, arguments);
  const Options options = line.options();
  const std::vector<std::string>& paths = line.words(options.boolean("check") ? 1 : 2, 2, kUsage);
  const Checkpoint checkpoint(paths[0]);
  if (options.boolean("check")) {
    checkpoint.verify();
    log_info("{}: every checksum holds", paths[0]);
  }
  if (paths.size() == 1) {
    if (options.given("save_dtype")) options.refuse("save_dtype", "but there is no OUT to write. Name a folder.");
    return;
  }
  const std::filesystem::path out = paths[1];
  if (holds_model_weights(out) && !options.boolean("overwrite_output_dir")) {
    throw InputError("{} already holds a model. Choose another folder, or add --overwrite_output_dir.", out.string());
  }
  merge_checkpoint(checkpoint, out, dtype_unless_auto(options, "save_dtype").value_or(checkpoint.state().save_dtype));
  log_info("the model of step {} is in {}", checkpoint.state().step, out.string());
}

}  // namespace
}  // namespace preftune

int main(int argc, char** argv) {
  return preftune::exit_status_after([&] {
    preftune::merge({argv + 1, argv + argc});
    return 0;
  });
}
