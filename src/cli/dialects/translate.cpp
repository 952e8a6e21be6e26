#include "cli/dialects/translate.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/error.h"
#include "cli/dialects/implied_objective.h"
#include "cli/dialects/leftovers.h"
#include "cli/dialects/other_files.h"
#include "cli/sweep.h"

namespace preftune::cli {
namespace {

bool is_ours(Command command, std::string_view key) { return option_named(key, command) != nullptr; }

// A recipe with one of these has most likely been written for another trainer, and gets the same leniency.
// Our own recipe.yaml has some of them too, at their defaults.
bool is_native(Command command, const Entry& entry) {
  const Option* option = option_named(entry.key, command);
  constexpr std::string_view kTelling =
      "report_to logging_dir run_name log_completions wandb_* mlflow_* save_only_model activation_offloading";
  if (option == nullptr || !is_listed(kTelling, entry.key)) return option != nullptr;
  return !option->fallback.empty() && entry.is_any_of(option->fallback);
}

std::vector<std::string> keys_of_dialects() {
  std::string keys;
  for (const Dialect& dialect : dialects()) {
    const auto add = [&](const auto& rules) {
      for (const auto& rule : rules) keys += fmt::format("{} ", rule.keys);
    };
    add(dialect.spellings);
    add(dialect.values);
    add(dialect.rewrites);
    add(dialect.lacking);
    keys += fmt::format("{} {} ", dialect.sections, dialect.unused);
  }
  std::vector<std::string> names = split_words(keys);
  std::erase_if(names, [](const std::string& name) { return name.ends_with('*'); });
  return names;
}

// Python's None, unless it is one of the option's words.
bool means_nothing(Command command, const Entry& entry) {
  if (!entry.is_scalar() || (command & kRecipe) == 0) return false;
  const Option* option = option_named(entry.key, command);
  if (option == nullptr) return entry.text == "None" || entry.text == "null";
  if (is_listed(option->words, "none")) return false;
  const bool is_text = option->kind == ValueKind::kText || option->kind == ValueKind::kList;
  return is_text ? entry.text == "None" && !entry.quoted : is_listed("none null", entry.word());
}

void add_entry(Command command, Entry entry, std::vector<Entry>& entries, Faults& faults) {
  std::ranges::replace(entry.key, '-', '_');
  if (means_nothing(command, entry)) {
    entry.kind = YamlValue::Kind::kNull;
    entry.text.clear();
  }
  if (std::ranges::any_of(dialects(), [&](const Dialect& other) { return is_listed(other.sections, entry.key); })) {
    const YamlValue section = entry.tree();
    if (!section.is_map() && !section.is_empty()) entry.refuse("but must be a map of keys.");
    for (const YamlValue& item : section.items)
      faults.attempt([&] { add_entry(command, entry.part(item), entries, faults); });
    return;
  }
  // Such a key only holds what aliases refer to.
  if (entry.anchored && !entry.is_scalar() && !takes_key(command, entry.key)) return;
  check_key(command, entry.key, entry.origin);
  const auto earlier = std::ranges::find(entries, entry.key, &Entry::key);
  if (earlier != entries.end()) {
    if (!entry.is_flag && entry.is_null()) return;
    if (!entry.is_flag && !earlier->is_null())
      throw InputError("{}: {} is already set on line {}. Keep one of the two.", entry.origin, entry.key,
                       earlier->line);
    entries.erase(earlier);
  }
  entries.push_back(std::move(entry));
}

const Dialect* marked_dialect(const std::vector<Entry>& entries) {
  const auto has = [&](const std::string& key) { return std::ranges::count(entries, key, &Entry::key) > 0; };
  // Keys that mark a dialect only together also stand, as null, in the dumped configs of others.
  const auto sets = [&](const std::string& key) {
    return has(key) && !std::ranges::find(entries, key, &Entry::key)->is_null();
  };
  for (const Dialect& dialect : dialects()) {
    for (std::string marker : split_words(dialect.markers)) {
      std::ranges::replace(marker, '+', ' ');
      const std::vector<std::string> keys = split_words(marker);
      if (keys.size() == 1 ? has(marker) : std::ranges::all_of(keys, sets)) return &dialect;
    }
  }
  return nullptr;
}

template <class Rule>
const Rule* rule_for(std::span<const Rule> rules, std::string_view key) {
  const auto rule = std::ranges::find_if(rules, [&](const Rule& one) { return is_listed(one.keys, key); });
  return rule == rules.end() ? nullptr : &*rule;
}

class Translator {
 public:
  Translator(Draft& draft, const Dialect* marked) : draft_(draft), marked_(marked) {}

  void run() {
    if (marked_ != nullptr) {
      Entry source;
      source.origin = fmt::format("the defaults of {}", marked_->name);
      source.key = "unset";
      draft_.set_all(source, marked_->defaults, Force::kDefault);
    }
    for (const Entry& entry : draft_.entries()) draft_.faults().attempt([&] { look_up(entry); });
    for (const Entry& entry : draft_.entries()) {
      const Dialect* dialect = dialect_for(entry);
      const Rewrite* rewrite = dialect == nullptr ? nullptr : rule_for(dialect->rewrites, entry.key);
      if (rewrite != nullptr && rewrite->apply != nullptr && !entry.is_null())
        draft_.faults().attempt([&] { rewrite->apply(draft_, entry); });
    }
  }

 private:
  // One of our keys changes its meaning only in the recipe's own dialect. TRL's tables add values to it everywhere.
  const Dialect* dialect_for(const Entry& entry) const {
    if ((draft_.command() & kRecipe) == 0) return nullptr;
    const Dialect* dialect = dialect_of_key(entry.key, marked_);
    if (dialect == nullptr || !is_ours(draft_.command(), entry.key)) return dialect;
    const bool counts = dialect == marked_ || dialect == &dialects().front();
    const bool has_meaning =
        rule_for(dialect->rewrites, entry.key) != nullptr || !is_listed(dialect->unused, entry.key);
    return counts && has_meaning ? dialect : nullptr;
  }

  void look_up(const Entry& entry) {
    const Dialect* dialect = dialect_for(entry);
    // No rule runs for None, which must still unset what another key of the recipe has set.
    const bool unsets = entry.is_flag && entry.is_null() && is_ours(draft_.command(), entry.key);
    if (dialect == nullptr || unsets) return assign(entry, entry.key, Force::kStated);
    if (rule_for(dialect->rewrites, entry.key) != nullptr || map_value(*dialect, entry)) return;
    if (const Spelling* spelling = rule_for(dialect->spellings, entry.key))
      return assign(entry, spelling->option, spelling->force);
    if (const Lacking* lacking = rule_for(dialect->lacking, entry.key)) {
      // The 0 in "[0]" is an index, and not a word for off.
      const bool lists_zero = entry.is_list() && entry.word() == "0";
      if (lists_zero || !entry.is_any_of(lacking->neutral)) entry.refuse_feature(lacking->feature);
    } else if (is_ours(draft_.command(), entry.key)) {
      assign(entry, entry.key, Force::kStated);
    } else if (rule_for(dialect->values, entry.key) == nullptr) {
      draft_.list_as_unused(entry.key);
    } else if (!entry.is_empty()) {
      refuse_value(*dialect, entry);
    }
  }

  bool map_value(const Dialect& dialect, const Entry& entry) {
    const auto map = std::ranges::find_if(dialect.values, [&](const ValueMap& one) {
      return is_listed(one.keys, entry.key) && !entry.is_empty() && entry.is_any_of(one.values);
    });
    if (map != dialect.values.end()) draft_.set_all(entry, map->sets, map->force);
    return map != dialect.values.end();
  }

  [[noreturn]] static void refuse_value(const Dialect& dialect, const Entry& entry) {
    std::vector<std::string> values;
    for (const ValueMap& map : dialect.values) {
      if (is_listed(map.keys, entry.key)) values.push_back(split_words(map.values).front());
    }
    entry.refuse(fmt::format("which preftune lacks. Choose from {}.", fmt::join(values, ", ")));
  }

  // The value may be one that TRL has for the option.
  void assign(const Entry& entry, std::string_view key, Force force) {
    if (entry.is_null() && entry.key == "max_length") return draft_.set(entry, entry.key, "none");
    if (entry.is_null() && !entry.is_flag) return;
    const Option& option = *option_named(key, draft_.command());
    for (const ValueMap& map : dialects().front().values) {
      if (key != entry.key && map.keys == key && !entry.is_empty() && entry.is_any_of(map.values))
        return draft_.set_all(entry, map.sets, map.force);
    }
    draft_.set(entry, option.name, option.kind == ValueKind::kTree ? entry.tree() : YamlValue(entry), force);
  }

  Draft& draft_;
  const Dialect* marked_;
};

void note_defaults(Draft& draft, const Dialect& dialect) {
  std::vector<std::string> held;
  for (const auto& [name, setting] : draft.settings()) {
    if (setting.force == Force::kDefault && draft.has(name) && name != "objective")
      held.push_back(fmt::format("{} {}", name, setting.value.text));
  }
  if (!held.empty()) draft.note(fmt::format("as by default in {}: {}", dialect.name, fmt::join(held, ", ")));
}

// What follows from the keys taken together.
void settle(Draft& draft, const std::filesystem::path& recipe, const YamlValue& document,
            const std::vector<Entry>& written, const Dialect* marked) {
  const bool names_objective = draft.has("objective");
  infer_objective(draft, recipe, document, marked);
  const auto is_native_entry = [&](const Entry& entry) { return is_native(draft.command(), entry); };
  const bool foreign = marked != nullptr || (!written.empty() && !names_objective && draft.has("objective")) ||
                       !std::ranges::all_of(written, is_native_entry);
  settle_leftovers(draft, {.keys = document, .is_foreign = foreign, .is_marked = marked != nullptr});
  if (marked != nullptr) note_defaults(draft, *marked);
}

}  // namespace

bool takes_key(Command command, std::string_view key) {
  return is_ours(command, key) || ((command & kRecipe) != 0 && dialect_of_key(key) != nullptr);
}

const Option* option_behind(Command command, std::string_view key) {
  const Dialect* dialect = is_ours(command, key) ? nullptr : dialect_of_key(key);
  const Spelling* spelling = dialect == nullptr ? nullptr : rule_for(dialect->spellings, key);
  return option_named(spelling == nullptr ? key : spelling->option, command);
}

void check_key(Command command, const std::string& key, std::string_view origin) {
  if (takes_key(command, key)) return;
  refuse_key(command, key, origin, (command & kRecipe) != 0 ? keys_of_dialects() : std::vector<std::string>{});
}

Options translate(Command command, const std::filesystem::path& recipe, const std::vector<Entry>& flags) {
  const YamlValue document = recipe.empty() ? YamlValue{} : read_yaml(recipe);
  refuse_other_files(command, recipe, document);
  Faults faults;
  std::vector<Entry> written;
  for (const YamlValue& item : document.items) faults.attempt([&] { add_entry(command, {item}, written, faults); });
  std::vector<Entry> entries = written;
  for (const Entry& flag : flags) faults.attempt([&] { add_entry(command, flag, entries, faults); });

  std::optional<SweepPoint> point;
  faults.attempt([&] { point = take_sweep_point(command, entries); });
  for (const Entry& swept : point ? point->entries : std::vector<Entry>{})
    faults.attempt([&] { add_entry(command, swept, entries, faults); });

  const Dialect* marked = marked_dialect(written.empty() ? entries : written);
  Draft draft(command, std::move(entries), faults);
  Translator(draft, marked).run();
  if ((command & kRecipe) != 0) faults.attempt([&] { settle(draft, recipe, document, written, marked); });
  Options options = draft.options();
  // The command would find these, but only at the next try.
  if (!faults.empty() && (command & kRecipe) != 0) faults.attempt([&] { options.refuse_those_of_other_objectives(); });
  faults.raise();
  draft.announce();
  if (point) point->name_the_run(options);
  return options;
}

}  // namespace preftune::cli
