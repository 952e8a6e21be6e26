// Every option, declared once. The flags, the recipe reader, --help, recipe.yaml and docs/options.md come from here.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace preftune::cli {

// The commands, as bits.
enum Command : uint16_t {
  kTrain = 1,
  kEval = 2,
  kData = 4,
  kPlan = 8,
  kGenerate = 16,
  kScore = 32,
  kTokenize = 64,
  kFetch = 128,
  kMerge = 256,
  kDoctor = 512,
};

// These read one and the same recipe, so each takes all its keys.
inline constexpr uint16_t kRecipe = kTrain | kEval | kData | kPlan;
inline constexpr uint16_t kRuns = kRecipe | kGenerate | kScore;

enum class ValueKind : uint8_t {
  kText,
  kList,  // Words: a YAML list, several after a flag, or joined by commas.
  kTree,  // A YAML map or list, which is kept as one line of YAML.
  kBoolean,
  kWord,         // Only the option's words.
  kInteger,      // Any.
  kCount,        // An integer from 0.
  kSize,         // An integer from 1.
  kNonNegative,  // A number from 0.
  kPositive,     // A number above 0.
  kBelowOne,     // A number in [0, 1).
  kShare,        // A number in (0, 1].
  kSteps,        // A whole number of steps, or a share of the run below 1; not 0.
  kStepsOrZero,
  kBytes,  // A positive number with a unit: "24GiB", "80GB".
};

struct Option {
  std::string_view name;
  ValueKind kind;
  std::string_view fallback;  // Empty: unset.
  uint16_t commands;
  std::string_view help;
  std::string_view words;      // Values that are taken whatever the kind, with spaces between.
  std::string_view spellings;  // Other names, with spaces between.
  // The objectives that use it, or none for all. "kto=0.5" also gives it another default there, and "*" stands for
  // those that are not listed. Any other objective refuses a changed value.
  std::string_view objectives;
};

struct OptionGroup {
  std::string_view title;
  std::span<const Option> options;
};

std::span<const OptionGroup> option_groups();

// The groups that are declared beside the code that reads them.
std::span<const Option> data_options();
std::span<const Option> objective_options();
std::span<const Option> source_options();

}  // namespace preftune::cli
