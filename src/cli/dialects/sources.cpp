#include "cli/dialects/sources.h"

#include <fmt/format.h>

#include "base/error.h"
#include "cli/source_options.h"

namespace preftune::cli {
namespace {

using Names = std::map<std::string, std::string>;

constexpr std::string_view kOtherKeys =
    "type fraction message_property_mappings chat_template chat_template_jinja roles_to_train train_on_eos "
    "train_on_eot conversation field_tools "
    "field field_messages field_system field_prompt field_chosen field_rejected field_completion field_label "
    "field_instruction field_input field_output prompt_format chosen_format rejected_format completion_format format "
    "no_input_format system_prompt system_format";
constexpr std::string_view kUnusedKeys = "ds_type trust_remote_code preprocess_shards";
constexpr std::string_view kLackingKeys =
    "shards shards_idx split_thinking field_thinking message_field_training* input_transform "
    "input_format step_separator";
constexpr std::string_view kFixedTemplates = "chatml llama3 zephyr";

// Alpaca's prompts, on which models were trained word for word.
constexpr std::string_view kAlpaca =
    "Below is an instruction that describes a task{}. Write a response that appropriately completes the request.\n\n"
    "### Instruction:\n{{instruction}}\n\n{}### Response:\n";

std::string replaced(std::string text, const std::string& from, const std::string& to) {
  for (size_t at = text.find(from); at != std::string::npos; at = text.find(from, at + to.size()))
    text.replace(at, from.size(), to);
  return text;
}

std::string family_of(const std::string& type) {
  const std::string name = replaced(type, "bradley_terry.", "");
  return name.substr(0, name.find('.'));
}

// The template that axolotl renders a data set with. Empty if it uses none.
std::string template_of(const Draft& draft, const YamlValue& source) {
  std::string family = family_of(source["type"].text);
  if (is_listed(kFixedTemplates, family)) return family;
  for (const char* key : {"chat_template_jinja", "chat_template", "conversation"}) {
    if (!source[key].is_empty() && source[key].text != "jinja") return source[key].text;
  }
  if (!is_listed("chat_template sharegpt", family)) return "";
  for (const char* key : {"chat_template_jinja", "chat_template"}) {
    if (!draft.entry(key).is_empty()) return draft.entry(key).text;
  }
  return "tokenizer_default";
}

// A run has one template, which the tuned model gets too.
void check_one_template(const Draft& draft, const Entry& entry) {
  if (draft.by_flag("chat_template") || draft.by_flag("dataset_name")) return;
  std::string first;
  for (const Entry* list : {&draft.entry("datasets"), &entry}) {
    for (const YamlValue& source : list->tree().as_list()) {
      const std::string own = template_of(draft, source);
      if (first.empty()) first = own;
      if (own.empty() || own == first) continue;
      throw InputError(
          "{}: this data set has the chat template {:.40}, and an earlier one has {:.40}, but a run has one template. "
          "Give them the same, or pass --chat_template.",
          source.origin, own, first);
    }
  }
}

class SourceTranslator {
 public:
  SourceTranslator(Draft& draft, Entry entry, bool alone) : draft_(draft), entry_(std::move(entry)), alone_(alone) {}

  YamlValue translate() && {
    if (entry_.is_scalar()) source_.put("path", entry_);
    for (const YamlValue& item : entry_.items) draft_.faults().attempt([&] { take(entry_.part(item)); });
    if (source_["path"].text.empty())
      throw InputError("{}: a data set needs a path: a file, a folder or a hub name.", entry_.origin);
    if (!columns_.is_empty()) source_.put("columns", columns_);
    if (!formats_.is_empty()) source_.put("formats", formats_);
    return std::move(source_);
  }

 private:
  void take(const Entry& item) {
    static const Names spellings{{"id", "path"},
                                 {"name", "config"},
                                 {"data_dir", "config"},
                                 {"message_field_role", "role_field"},
                                 {"message_field_content", "content_field"}};
    const std::string& key = spellings.contains(item.key) ? spellings.at(item.key) : item.key;
    if (is_listed(kUnusedKeys, key)) return draft_.list_as_unused(key);
    if (is_listed(kLackingKeys, key)) {
      if (!item.is_off()) item.refuse_feature("this way to prepare rows");
    } else if (!is_listed(kSourceKeys, key) && !is_listed(kOtherKeys, key)) {
      const std::optional<std::string> nearest =
          nearest_name(key, split_words(fmt::format("{} {}", kSourceKeys, kOtherKeys)));
      throw InputError("{}: a data set has no key \"{}\". {}", item.origin, key,
                       nearest ? fmt::format("Did you mean {}?", *nearest) : "Remove it.");
    } else if (item.is_empty()) {
      return;
    } else if (key == "roles") {
      take_roles(item);
    } else if (key == "columns" && item.is_list()) {
      source_.put("select_columns", item);
    } else if (key == "columns" || key == "formats") {
      (key == "columns" ? columns_ : formats_) = item;
    } else if (is_listed(kSourceKeys, key)) {
      source_.put(key, item);
    } else {
      take_other(item);
    }
  }

  void take_other(const Entry& item) {
    const std::string& key = item.key;
    if (key == "type") {
      take_type(item);
    } else if (key == "fraction") {
      if (!alone_)
        item.refuse("but preftune lacks shares of a whole mixture. Give weight, a share of this set's rows.");
    } else if (key == "message_property_mappings") {
      for (const YamlValue& name : item.items) {
        if (is_listed("role content", name.key) && name.text != name.key) source_.put(name.key + "_field", name);
      }
    } else if (key.starts_with("chat_template")) {
      if (item.text != "jinja") draft_.set(item, "chat_template", item.text, Force::kOverriding);
    } else if (key == "conversation") {
      if (!is_listed(kFixedTemplates, item.text))
        item.refuse("but preftune lacks FastChat's templates. Give chat_template.");
      draft_.set(item, "chat_template", item.text, Force::kOverriding);
    } else if (key == "roles_to_train" || key.starts_with("train_on_")) {
      if (!item.is_any_of("assistant gpt turn")) item.refuse_feature("a choice of the scored turns and EOS tokens");
    } else if (key == "field") {
      map_column("text", item.text);
    } else if (key == "field_messages") {
      map_column(draft_.value("objective").text == "sft" ? "messages" : "prompt", item.text);
    } else if (is_listed(
                   "field_system field_prompt field_chosen field_rejected field_completion field_label field_tools",
                   key)) {
      map_column(key.substr(key.find('_') + 1), item.text);
    } else if (is_listed("prompt_format chosen_format rejected_format completion_format", key)) {
      formats_.put(key.substr(0, key.find('_')), item);
    }
  }

  // axolotl lists, under each of our roles, the data set's names for it.
  void take_roles(const Entry& item) {
    YamlValue roles;
    for (const YamlValue& role : item.items) {
      if (!role.is_list()) roles.put(role.key, role);
      for (const YamlValue& name : role.items) {
        if (name.text != role.key) roles.put(name.text, YamlValue::scalar(role.key));
      }
    }
    source_.put("roles", item.is_map() ? roles : static_cast<const YamlValue&>(item));
  }

  // The columns of the fixed types are detected from the rows, so only their template matters.
  void take_type(const Entry& type) {
    if (type.is_map()) {
      for (const YamlValue& item : type.items) take(type.part(item));
      if (draft_.value("objective").text == "sft") take_instructions(type);
      return;
    }
    const std::string name = replaced(type.text, "bradley_terry.", "");
    const std::string family = family_of(type.text);
    if (is_listed("chat_template sharegpt chatml llama3 zephyr", family)) {
      source_.put("as_messages", YamlValue::scalar("true"));
      draft_.set(type, "assistant_only_loss", "true", Force::kDefault);
      if (is_listed(kFixedTemplates, family)) draft_.set(type, "chat_template", family, Force::kOverriding);
    } else if (name == "alpaca") {
      map_column("completion", "output");
      set_prompts(
          fmt::format(kAlpaca, ", paired with an input that provides further context", "### Input:\n{input}\n\n"),
          fmt::format(kAlpaca, "", ""));
    } else if (!is_listed("completion passthrough user_defined", family)) {
      if (!draft_.by_flag("dataset_name"))
        type.refuse(
            "but preftune lacks this prompt strategy of axolotl's. Give the entry columns and formats instead.");
      draft_.list_as_unused(type.key);
    }
  }

  void take_instructions(const Entry& type) {
    const auto text = [&](const char* key, const char* fallback) {
      return type[key].is_empty() ? fallback : type[key].text;
    };
    std::string start;
    if (!type["system_prompt"].is_empty() || !type["field_system"].is_empty())
      start = replaced(text("system_format", "{system}"), "{system}", text("system_prompt", "{system}"));
    const auto prompt = [&](const char* key, const char* fallback) {
      return start +
             replaced(text(key, fallback), "{instruction}", "{" + text("field_instruction", "instruction") + "}");
    };
    map_column("input", text("field_input", "input"));
    map_column("completion", text("field_output", "output"));
    set_prompts(prompt("format", "{instruction} {input} "), prompt("no_input_format", "{instruction} "));
  }

  void set_prompts(std::string with_input, std::string without) {
    formats_.put("prompt", YamlValue::scalar(std::move(with_input)));
    formats_.put("prompt_without_input", YamlValue::scalar(std::move(without)));
  }

  void map_column(const std::string& ours, const std::string& theirs) {
    if (ours != theirs) columns_.put(ours, YamlValue::scalar(theirs));
  }

  Draft& draft_;
  Entry entry_;
  bool alone_;
  YamlValue source_;
  YamlValue columns_;
  YamlValue formats_;
};

YamlValue translated_sources(Draft& draft, const Entry& entry, const std::string& usual_split) {
  const std::vector<YamlValue> items = entry.tree().as_list();
  draft.faults().attempt([&] { check_one_template(draft, entry); });
  YamlValue sources{.kind = YamlValue::Kind::kList};
  for (const YamlValue& item : items) {
    YamlValue source = SourceTranslator(draft, entry.part(item), items.size() == 1).translate();
    if (const YamlValue files = source["data_files"]; files.is_map()) {
      const std::string unnamed = files.items.size() == 1 ? files.items.front().key : usual_split;
      const std::string split = source["split"].is_empty() ? unnamed : source["split"].text;
      const YamlValue& of_split = files[split.substr(0, split.find('['))];
      if (of_split.is_empty()) entry.part(files).refuse(fmt::format("but names no files for the split {}.", split));
      source.put("data_files", of_split);
    }
    // To the datasets library these paths name a reader, and the files stand alone.
    if (const std::vector<YamlValue> files = source["data_files"].as_list();
        is_listed("json csv parquet arrow", source["path"].text) && files.size() == 1) {
      source.erase("data_files");
      source.put("path", files.front());
    }
    sources.items.push_back(std::move(source));
  }
  return sources;
}

}  // namespace

void set_training_sources(Draft& draft, const Entry& entry) {
  if (!entry.is_empty()) draft.set(entry, "datasets", translated_sources(draft, entry, "train"), Force::kStated);
}

void set_held_out_sources(Draft& draft, const Entry& entry) {
  if (!entry.is_empty()) draft.set(entry, "eval_datasets", translated_sources(draft, entry, "test"), Force::kStated);
}

}  // namespace preftune::cli
