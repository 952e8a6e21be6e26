// Every option, declared once. The flags, the recipe reader, --help, recipe.yaml and docs/options.md come from here.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace preftune {

// The commands, as bits.
enum Command : uint8_t {
  kTrain = 1,
  kEval = 2,
  kData = 4,
  kGenerate = 8,
  kTokenize = 16,
  kFetch = 32,
  kMerge = 64,
};

enum class ValueKind : uint8_t {
  kText,
  kList,  // Words: a YAML list, several after a flag, or joined by commas.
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
};

struct Option {
  std::string_view name;
  ValueKind kind;
  std::string_view fallback;  // Empty: unset.
  uint8_t commands;
  std::string_view help;
  std::string_view words;      // Values that are taken whatever the kind, with spaces between.
  std::string_view spellings;  // Other names, with spaces between.
};

struct OptionGroup {
  std::string_view title;
  std::span<const Option> options;
};

std::span<const OptionGroup> option_groups();

}  // namespace preftune
