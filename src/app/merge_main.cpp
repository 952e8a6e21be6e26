// The `preftune-merge` program: one process, with no GPU and no MPI.
#include "base/log.h"
#include "base/output.h"
#include "base/paths.h"
#include "cli/command_line.h"
#include "cli/exit_status.h"
#include "cli/help.h"
#include "hf/adapter.h"
#include "hf/model_weights.h"
#include "merge/merge.h"
#include "merge/merge_lora.h"
#include "version/version.h"

namespace preftune::app {
namespace {
namespace fs = std::filesystem;

constexpr const char* kUsage =
    "CHECKPOINT OUT [--save_dtype TYPE] [--merge_lora], ADAPTER OUT --merge_lora, or CHECKPOINT --check";

void refuse_options_without_effect(const cli::Options& options, bool has_out) {
  constexpr const char* kNoOut = "but there is no OUT to write. Name a folder.";
  if (!has_out && options.given("save_dtype")) options.refuse("save_dtype", kNoOut);
  if (!has_out && options.boolean("merge_lora")) options.refuse("merge_lora", kNoOut);
  if (!has_out && options.given("model_name_or_path")) options.refuse("model_name_or_path", kNoOut);
  if (options.given("merge_base") && !options.boolean("merge_lora")) {
    options.refuse("merge_base", "but a base model is read only with --merge_lora. Add that, or leave this out.");
  }
}

merge::LoraMergeSettings lora_merge_settings(const cli::Options& options) {
  merge::LoraMergeSettings settings{.base_model = options.text("model_name_or_path"),
                                    .dtype = options.dtype_unless_auto("save_dtype"),
                                    .overwrites = options.boolean("overwrite_output_dir")};
  if (options.text("merge_base") == "quantized") settings.base = merge::MergeBase::kQuantised;
  if (options.text("merge_base") == "original") settings.base = merge::MergeBase::kOriginal;
  return settings;
}

void merge_from_adapter(const cli::Options& options, const std::vector<std::string>& paths) {
  if (options.boolean("check")) options.refuse("check", "but an adapter's folder has no checksums. Give a checkpoint.");
  if (!options.boolean("merge_lora")) {
    throw InputError("{}: is an adapter already. Add --merge_lora to merge it into its base model.", paths[0]);
  }
  merge::merge_lora_folder(paths[0], paths[1], lora_merge_settings(options));
  log_info("the merged model is in {}", paths[1]);
}

void merge_from_checkpoint(const cli::Options& options, const std::vector<std::string>& paths) {
  const checkpoint::Checkpoint checkpoint(paths[0]);
  if (options.boolean("check")) {
    checkpoint.verify();
    log_info("{}: every checksum holds", paths[0]);
  }
  if (paths.size() == 1) return;
  const bool into_base = options.boolean("merge_lora");
  if (into_base) {
    merge::merge_lora_checkpoint(checkpoint, paths[1], lora_merge_settings(options));
  } else {
    merge::merge_checkpoint(checkpoint, paths[1], options.dtype_unless_auto("save_dtype"),
                            options.text("model_name_or_path"), options.boolean("overwrite_output_dir"));
  }
  log_info("the {} of step {} is in {}", merge::holds_adapter(checkpoint) && !into_base ? "adapter" : "model",
           checkpoint.state().step, paths[1]);
}

void run(const std::vector<std::string>& arguments) {
  if (!arguments.empty() && arguments.front() == "--version") {
    print_result(version::version_report(), "");
    return;
  }
  if (cli::asks_for_help(arguments)) {
    print_result(fmt::format("preftune-merge {}\n\nTurns a sharded checkpoint into a Hugging Face folder, or a LoRA "
                             "checkpoint into a PEFT adapter.\n{}",
                             kUsage, cli::options_help(cli::kMerge)),
                 "");
    return;
  }
  const cli::CommandLine line(cli::kMerge, arguments);
  const cli::Options options = line.options();
  const std::vector<std::string>& paths = line.words(options.boolean("check") ? 1 : 2, 2, kUsage);
  refuse_options_without_effect(options, paths.size() == 2);
  if (is_here(fs::path(paths[0]) / hf::kAdapterConfigFile)) {
    merge_from_adapter(options, paths);
  } else if (hf::holds_model_weights(paths[0])) {
    throw InputError("{}: is a whole model already, which needs no merge. Use it as it is, or name a checkpoint in it.",
                     paths[0]);
  } else {
    merge_from_checkpoint(options, paths);
  }
}

}  // namespace
}  // namespace preftune::app

int main(int argc, char** argv) {
  return preftune::cli::exit_status_after([&] {
    preftune::app::run({argv + 1, argv + argc});
    return 0;
  });
}
