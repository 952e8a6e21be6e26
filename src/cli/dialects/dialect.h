// Other trainers' keys, as tables in front of our own options. A key is translated, or listed as unused, or refused
// because it would change the result.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace preftune::cli {

class Draft;
struct Entry;

// Which of two keys decides an option. A flag beats a recipe at any force but kDefault.
enum class Force : uint8_t { kDefault, kHint, kImplied, kStated, kOverriding };

// In these tables a list is words with spaces between, and "wandb_*" stands for every key that begins so.

struct Spelling {
  std::string_view keys;
  std::string_view option;
  Force force = Force::kStated;
  std::string_view exception;  // For the reference, where a later rule changes the meaning.
};

// What some values of a key mean. The others are refused, unless the key is ours or has a Spelling.
struct ValueMap {
  std::string_view keys;
  std::string_view values;
  std::string_view sets;  // "objective=cpo loss_type=simpo". "chat_template=" unsets.
  Force force = Force::kImplied;
  std::string_view exception;
};

// For what a table cannot say. Rewrites run after the tables, so they can read what those have set.
struct Rewrite {
  std::string_view keys;
  void (*apply)(Draft&, const Entry&);
  std::string_view meaning;
};

struct Lacking {
  std::string_view keys;
  std::string_view feature;
  std::string_view neutral = "false none 0";  // These values ask for nothing, as an empty one does.
};

struct Dialect {
  std::string_view name;
  // A recipe with one of these keys is in this dialect; "a+b" needs both. Its tables then come first, its defaults
  // hold, and keys of other objectives are unused, as they are there.
  std::string_view markers;
  std::string_view defaults;  // Where they differ from ours, written like ValueMap::sets.
  std::string_view sections;  // Maps whose entries count as keys of the recipe.
  std::span<const Spelling> spellings;
  std::span<const ValueMap> values;
  std::span<const Rewrite> rewrites;
  std::span<const Lacking> lacking;
  std::string_view unused;
};

Dialect trl_dialect();
Dialect first_ppo_dialect();
Dialect handbook_dialect();
Dialect simpo_dialect();
Dialect orpo_paper_dialect();
Dialect open_assistant_dialect();
Dialect axolotl_dialect();
Dialect launcher_dialect();

// All of them. Where two have a key, the earlier one says what it means outside both.
std::span<const Dialect> dialects();

// The first with a rule for `key`, or null.
const Dialect* dialect_of_key(std::string_view key, const Dialect* preferred = nullptr);

}  // namespace preftune::cli
