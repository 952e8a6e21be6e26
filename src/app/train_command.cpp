#include "app/commands.h"
#include "app/read_settings.h"
#include "app/recipe.h"
#include "train/trainer.h"

namespace preftune::app {
namespace {

// Pins each `auto` that depends on the hardware. The device and the collectives stay free, so the recipe runs
// elsewhere.
Options resolved(Options options, const train::TrainSettings& settings, const train::Trainer& trainer) {
  const auto pin = [&](const char* name, const auto& value) { options.set(name, fmt::format("{}", value), "the run"); };
  pin("precision", name_of(trainer.runtime().device().compute_type()));
  const runtime::Layout& layout = trainer.runtime().layout();
  pin("tensor_parallel_size", layout.tensor);
  pin("zero_stage", layout.zero_stage);
  pin("recompute", name_of(layout.recompute));
  pin("global_batch_size", trainer.global_batch_size());
  pin("gradient_accumulation_steps", 1);
  if (settings.job.objective.name == "grpo")
    pin("use_bias_correction_kl", trainer.objective_settings().grpo.use_bias_correction_kl);
  if (const int64_t prompt = settings.job.data.limits.prompt; prompt < data::kNoLimit / 2)
    pin("max_prompt_length", prompt);
  if (const std::optional<hf::AdapterConfig>& adapter = trainer.source().adapter) {
    pin("use_peft", true);
    pin("lora_r", adapter->rank);
    pin("lora_alpha", adapter->alpha);
    pin("use_rslora", adapter->rslora);
    pin("lora_dropout", adapter->dropout);
    // An adapter that is continued may have brought its base's quantisation.
    if (trainer.source().tuning.quantises && !trainer.source().config.quantised) {
      pin("load_in_4bit", true);
      pin("bnb_4bit_use_double_quant", trainer.source().double_quantised);
    }
  }
  return options;
}

void refuse_unwanted_adapter(const Options& options, const load::ModelSource& source) {
  if (!source.adapter || !options.given("use_peft") || options.boolean("use_peft")) return;
  if (!options.text("lora_model_dir").empty()) return;
  options.refuse("use_peft", fmt::format("but {0} is an adapter. Remove the key to train it further. To train all "
                                         "weights, merge it first: preftune-merge {0} OUT --merge_lora",
                                         options.text("model_name_or_path")));
}

}  // namespace

void run_train(const parallel::World& world, const Options& options) {
  train::TrainSettings settings;
  world.run_and_agree([&] { settings = train_settings(options); });
  train::Trainer trainer(world, settings);
  world.run_and_agree([&] { refuse_unwanted_adapter(options, trainer.source()); });
  trainer.run(recipe_text(resolved(options, settings, trainer)));
}

}  // namespace preftune::app
