#include "app/commands.h"
#include "app/read_settings.h"
#include "cli/recipe.h"
#include "session/training.h"

namespace preftune::app {
namespace {

// Pins each `auto` that depends on the hardware. The device and the collectives stay free, so the recipe runs
// elsewhere.
cli::Options resolved(cli::Options options, const job::TrainSettings& settings, session::Session& session,
                      const train::Run& run) {
  const load::ModelSource& policy = session.models().policy;
  const auto pin = [&](const char* name, const auto& value) { options.set(name, fmt::format("{}", value), "the run"); };
  pin("precision", name_of(session.precision()));
  const runtime::Layout& layout = session.runtime().layout();
  pin("tensor_parallel_size", layout.tensor);
  pin("context_parallel_size", layout.context);
  pin("zero_stage", layout.zero_stage);
  pin("recompute", name_of(layout.recompute));
  pin("global_batch_size", run.batch_size);
  pin("gradient_accumulation_steps", 1);
  if (settings.job.objective.name == "grpo") pin("use_bias_correction_kl", run.objective.grpo.use_bias_correction_kl);
  if (const int64_t prompt = settings.job.data.limits.prompt; prompt < data::kNoLimit / 2)
    pin("max_prompt_length", prompt);
  if (const std::optional<hf::AdapterConfig>& adapter = policy.adapter) {
    pin("use_peft", true);
    pin("lora_r", adapter->rank);
    pin("lora_alpha", adapter->alpha);
    pin("use_rslora", adapter->rslora);
    pin("lora_dropout", adapter->dropout);
    // An adapter that is continued may have brought its base's quantisation.
    if (is_quantised(policy.tuning.format) && !policy.config.quantised) {
      for (const char* key : load::kFormatKeys) pin(key, load::format_sets(policy.tuning.format, key));
    }
  }
  return options;
}

void refuse_unwanted_adapter(const cli::Options& options, const load::ModelSource& source) {
  if (!source.adapter || !options.given("use_peft") || options.boolean("use_peft")) return;
  if (!options.text("lora_model_dir").empty()) return;
  options.refuse("use_peft", fmt::format("but {0} is an adapter. Remove the key to train it further. To train all "
                                         "weights, merge it first: preftune-merge {0} OUT --merge_lora",
                                         options.text("model_name_or_path")));
}

}  // namespace

void run_train(const parallel::World& world, const cli::Options& options) {
  job::TrainSettings settings;
  world.run_and_agree([&] { settings = train_settings(options); });
  session::Session session(world, settings.job.runtime, settings.job.model);
  world.run_and_agree([&] { refuse_unwanted_adapter(options, session.models().policy); });
  session::run_training(session, settings, [&](const train::Run& run) {
    const cli::Options pinned = resolved(options, settings, session, run);
    return session::RecipeTexts{cli::recipe_text(pinned), cli::public_recipe_text(pinned)};
  });
}

}  // namespace preftune::app
