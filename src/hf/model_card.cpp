#include "hf/model_card.h"

#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "base/files.h"
#include "base/log.h"
#include "base/paths.h"
#include "io/digest.h"
#include "io/set_aside.h"

namespace preftune::hf {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ModelCard::Source, name, is_on_hub)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ModelCard, objective, base, datasets, recipe, step, results)

namespace {

constexpr std::string_view kCardMark = "<!-- Written by preftune. Its checksum, by which an edited card is kept: ";

std::string with_checksum(const std::string& text) {
  return fmt::format("{}{}{:.16} -->\n", text, kCardMark, io::sha256(text));
}

// As numeric references, which Markdown never takes for markup.
std::string as_plain_text(std::string_view text) {
  std::string escaped;
  for (const unsigned char letter : text) {
    const bool is_markup =
        letter < ' ' || std::string_view("\\`*[]<>|&$~").find(static_cast<char>(letter)) != text.npos;
    escaped += is_markup ? fmt::format("&#{};", int{letter}) : std::string(1, static_cast<char>(letter));
  }
  return escaped;
}

std::string link_to(const ModelCard::Source& source, std::string_view kind) {
  if (!source.is_on_hub) return as_plain_text(source.name);
  return fmt::format("[{0}](https://huggingface.co/{1}{0})", source.name, kind);
}

// The hub refuses a card whose base_model or datasets are not names of its own.
std::string metadata_of(const ModelCard& card, bool is_adapter) {
  std::string text = fmt::format("---\nlibrary_name: {}\n", is_adapter ? "peft" : "transformers");
  if (!card.objective.empty())
    text += fmt::format("pipeline_tag: text-{}\n", card.objective == "reward" ? "classification" : "generation");
  if (card.base.is_on_hub) text += fmt::format("base_model: {:?}\n", card.base.name);
  std::vector<std::string> datasets;
  for (const ModelCard::Source& source : card.datasets) {
    if (source.is_on_hub) datasets.push_back(source.name);
  }
  if (!datasets.empty()) text += fmt::format("datasets: {}\n", datasets);
  return text + fmt::format("tags: [preftune{}{}]\n---\n", card.objective.empty() ? "" : ", " + card.objective,
                            is_adapter ? ", lora" : "");
}

std::string results_of(const ModelCard& card) {
  if (!card.results.contains("step")) return "";
  std::string rows;
  bool is_evaluation = false;
  for (const auto& [name, value] : card.results) {
    is_evaluation |= name.starts_with("eval_");
    if (name != "step") rows += fmt::format("| {} | {:.4g} |\n", as_plain_text(name), value);
  }
  return fmt::format("\n## Results\n\nOn the {} at step {:.0f}:\n\n| Metric | Value |\n|---|---|\n{}",
                     is_evaluation ? "eval set" : "training batches, with no eval set,", card.results.at("step"), rows);
}

std::string card_text(const ModelCard& card, const std::string& title, bool is_adapter) {
  std::string text = fmt::format("{}\n# {}\n\n", metadata_of(card, is_adapter), as_plain_text(title));
  if (card.objective.empty()) return text + "Merged with preftune, from files that do not describe their training.\n\n";
  std::vector<std::string> datasets;
  datasets.reserve(card.datasets.size());
  for (const ModelCard::Source& source : card.datasets) datasets.push_back(link_to(source, "datasets/"));
  text += fmt::format("{} {}, trained with preftune.\n\n- Objective: {}\n- Data: {}\n- Steps: {}\n",
                      is_adapter ? "A LoRA adapter for" : "A fine-tuned version of", link_to(card.base, ""),
                      card.objective, fmt::join(datasets, ", "), format_count(card.step));
  // Every line of a recipe starts with a key, so none can end the block.
  return fmt::format(
      "{}{}\n## Recipe\n\nThe settings that differ from the defaults, with `auto` resolved:\n\n```yaml\n{}```\n\n",
      text, results_of(card), card.recipe);
}

}  // namespace

ModelCard::Source ModelCard::Source::named(const std::string& name_or_path, bool is_on_hub) {
  if (is_on_hub) return {name_or_path, true};
  const std::filesystem::path path = std::filesystem::absolute(name_or_path).lexically_normal();
  return {(path.has_filename() ? path : path.parent_path()).filename()};
}

std::string ModelCard::json() const {
  return nlohmann::json(*this).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

ModelCard ModelCard::parse(const std::string& json) {
  try {
    return nlohmann::json::parse(json);
  } catch (const nlohmann::json::exception&) {
    return {};
  }
}

bool has_own_card(const std::filesystem::path& folder) {
  const std::filesystem::path file = folder / kModelCardFile;
  if (!is_plain_file(file) || std::filesystem::is_symlink(file)) return false;
  const std::string text = read_file(file);
  return text == with_checksum(text.substr(0, text.rfind(kCardMark)));
}

void write_card(const std::filesystem::path& folder, const ModelCard& card, bool is_adapter) {
  const std::filesystem::path file = folder / kModelCardFile;
  if (is_in_its_folder(file) && !has_own_card(folder)) {
    if (!is_plain_file(file) || read_file(file).find(kCardMark) == std::string::npos)
      return log_info("card       none is written, because {} is not preftune's", file.string());
    io::set_aside(file);
  }
  write_file(file, with_checksum(card_text(card, ModelCard::Source::named(folder, false).name, is_adapter)));
}

}  // namespace preftune::hf
