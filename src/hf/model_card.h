// README.md, the model card beside each model or adapter that we write. It is meant for the hub, so it names no folder
// of the user's.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace preftune::hf {

inline constexpr const char* kModelCardFile = "README.md";
inline constexpr const char* kModelCardNote = "model_card";  // Of a checkpoint.

// What a card says. A checkpoint and a model's record keep it, so that a merge can write the card too.
struct ModelCard {
  struct Source {
    static Source named(const std::string& name_or_path, bool is_on_hub);

    std::string name;  // On the hub, or else the last part of a path.
    bool is_on_hub = false;
  };

  std::string json() const;
  static ModelCard parse(const std::string& json);  // An empty card if `json` is none.

  std::string objective;
  Source base;
  std::vector<Source> datasets;
  std::string recipe;  // YAML
  int64_t step = 0;    // Of the weights.
  // The last line of metrics.jsonl up to that step, which is its evaluation if it had one.
  std::map<std::string, double> results;
};

// Whether `folder` has a card of ours that nobody has edited.
bool has_own_card(const std::filesystem::path& folder);

// A card of ours that was edited is set aside. Any other README.md stays, and then no card is written.
void write_card(const std::filesystem::path& folder, const ModelCard& card, bool is_adapter);

}  // namespace preftune::hf
