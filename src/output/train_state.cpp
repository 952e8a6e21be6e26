#include "output/train_state.h"

#include <sstream>

#include "checkpoint/manifest.h"

namespace preftune::output {
namespace {

constexpr std::string_view kObjectivePrefix = "objective.";
constexpr const char* kLongRowsNote = "layout_of_long_rows";

std::string hardware_of(const runtime::Machine& machine) {
  return fmt::format("{} x {}, {} a node", machine.ranks, machine.name, machine.ranks_per_node);
}

std::string layout_note(const runtime::Layout& layout) {
  std::string sampling = fmt::format(" {} {:d}", layout.concurrent_samples, layout.gathers_to_sample);
  if (layout.cached_samples < layout.concurrent_samples) sampling += fmt::format(" {}", layout.cached_samples);
  return fmt::format("{} {} {} {} {} {}{}", layout.tensor, layout.zero_stage, layout.zero_group,
                     name_of(layout.recompute), layout.micro_batch_tokens, layout.logit_chunk,
                     layout.concurrent_samples > 0 ? sampling : "");
}

std::optional<runtime::Layout> parse_layout_note(const std::string& text) {
  runtime::Layout layout;
  std::string recompute;
  std::istringstream fields(text);
  if (!(fields >> layout.tensor >> layout.zero_stage >> layout.zero_group >> recompute >> layout.micro_batch_tokens >>
        layout.logit_chunk)) {
    return std::nullopt;
  }
  layout.recompute = runtime::recompute_named(recompute);
  fields >> layout.concurrent_samples >> layout.gathers_to_sample;
  if (!(fields >> layout.cached_samples)) layout.cached_samples = layout.concurrent_samples;
  return layout;
}

// A note that is absent leaves its field at the default.
TrainState parse_train_state(const Notes& notes, int64_t step) {
  const auto text = [&](const char* name) { return notes.contains(name) ? notes.at(name) : ""; };
  const auto count = [&](const char* name) -> int64_t { return notes.contains(name) ? std::stoll(notes.at(name)) : 0; };
  TrainState state{.run_id = text("run"),
                   .started = count("started"),
                   .history = text("history"),
                   .step = step,
                   .updates = count("updates"),
                   .tokens = count("tokens"),
                   .unevaluated = notes.contains("unevaluated"),
                   .failed_evaluation = notes.contains("failed_evaluation"),
                   .skipped = {count("steps_not_finite"), count("steps_too_high")},
                   .hardware = text("hardware"),
                   .libraries = text("libraries"),
                   .layout = parse_layout_note(text("layout"))};
  if (state.layout && notes.contains(kLongRowsNote)) {
    std::istringstream(text(kLongRowsNote)) >> state.layout->context >> state.layout->mlp_tile >>
        state.layout->offloads_activations;
  }
  if (notes.contains("unlogged")) state.unlogged = StepTotals::parse(text("unlogged"));
  if (notes.contains("loss_scale")) state.loss_scale = {std::stod(text("loss_scale")), count("updates_at_loss_scale")};
  if (notes.contains("best_criterion")) {
    state.best = {text("best_criterion"), text("best_checkpoint"), count("best_step"), std::stod(text("best_value")),
                  count("evaluations_without_gain")};
  }
  for (const auto& [name, value] : notes) {
    if (name.starts_with(kObjectivePrefix)) state.objective[name.substr(kObjectivePrefix.size())] = std::stod(value);
  }
  return state;
}

}  // namespace

TrainState TrainState::of(const checkpoint::Checkpoint& checkpoint) {
  for (const char* name : {"started", "updates", "tokens", "unlogged"}) required_note(checkpoint, name);
  return parse_train_state(checkpoint.state().notes, checkpoint.state().step);
}

std::optional<TrainState> TrainState::in(const std::filesystem::path& folder) {
  const std::optional<checkpoint::Manifest> manifest = checkpoint::intact_manifest(folder);
  if (!manifest) return std::nullopt;
  return parse_train_state(manifest->notes, manifest->step);
}

Notes TrainState::notes() const {
  Notes notes;
  const auto put = [&](const std::string& name, const auto& value) { notes[name] = fmt::format("{}", value); };
  put("run", run_id);
  put("started", started);
  if (!history.empty()) put("history", history);
  put("updates", updates);
  put("tokens", tokens);
  put("unlogged", unlogged.serialize());
  if (unevaluated) put("unevaluated", true);
  if (failed_evaluation) put("failed_evaluation", true);
  if (loss_scale) {
    put("loss_scale", loss_scale->value);
    put("updates_at_loss_scale", loss_scale->clean_updates);
  }
  if (skipped.not_finite + skipped.too_high > 0) {
    put("steps_not_finite", skipped.not_finite);
    put("steps_too_high", skipped.too_high);
  }
  if (best) {
    put("best_criterion", best->criterion);
    put("best_checkpoint", best->checkpoint.string());
    put("best_step", best->step);
    put("best_value", best->value);
    put("evaluations_without_gain", best->evaluations_without_gain);
  }
  for (const auto& [name, value] : objective) put(std::string(kObjectivePrefix) + name, value);
  put("hardware", hardware);
  put("libraries", libraries);
  if (layout) put("layout", layout_note(*layout));
  if (layout && (layout->context > 1 || layout->mlp_tile > 0 || layout->offloads_activations))
    put(kLongRowsNote, fmt::format("{} {} {:d}", layout->context, layout->mlp_tile, layout->offloads_activations));
  return notes;
}

void TrainState::set_placement(const runtime::Machine& machine, const runtime::Layout& chosen) {
  hardware = hardware_of(machine);
  libraries = machine.libraries;
  layout = chosen;
}

std::optional<runtime::Layout> TrainState::layout_on(const runtime::Machine& machine) const {
  return hardware == hardware_of(machine) ? layout : std::nullopt;
}

}  // namespace preftune::output
