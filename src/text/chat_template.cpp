#include "text/chat_template.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "text/jinja/budget.h"
#include "text/jinja/evaluator.h"
#include "text/jinja/parser.h"
#include "text/tokenizer_config.h"
#include "text/unicode.h"

namespace preftune::text {
namespace {

using OrderedJson = nlohmann::ordered_json;

jinja::Value to_string_value(const std::string& text) {
  if (find_invalid_utf8(text) != std::string::npos) throw InputError("the conversation is not valid UTF-8");
  return text;
}

jinja::Value to_value(const OrderedJson& json, int depth) {
  if (depth == jinja::Value::kMaxDepth) throw InputError("the conversation is nested more than {} deep", depth);
  if (json.is_string()) return to_string_value(json.get_ref<const std::string&>());
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_float() || (json.is_number_unsigned() && !std::in_range<int64_t>(json.get<uint64_t>()))) {
    return json.get<double>();
  }
  if (json.is_number()) return json.get<int64_t>();
  if (json.is_array()) {
    jinja::List items;
    for (const OrderedJson& item : json) items.push_back(to_value(item, depth + 1));
    return jinja::Value(std::move(items));
  }
  if (!json.is_object()) return nullptr;
  jinja::Dict entries;
  for (const auto& [key, member] : json.get_ref<const OrderedJson::object_t&>()) {
    entries.emplace_back(to_string_value(key), to_value(member, depth + 1));
  }
  return jinja::Value(std::move(entries));
}

[[noreturn]] void rethrow_at(const std::string& origin, int line, const InputError& error) {
  throw InputError("{}, line {}: {}", origin, line, repair_utf8(error.what()));
}

}  // namespace

ChatTemplate::ChatTemplate(std::string source, std::string origin, const Tokenizer& tokenizer)
    : source_(std::move(source)), origin_(std::move(origin)), special_tokens_(tokenizer.special_tokens()) {
  jinja::reset_budget();
  int line = 1;
  try {
    statements_ = std::make_shared<jinja::Body>(jinja::parse(source_, line));
  } catch (const InputError& error) {
    rethrow_at(origin_, line, error);
  }
}

std::optional<ChatTemplate> ChatTemplate::from_folder(const std::filesystem::path& folder, const Tokenizer& tokenizer) {
  std::optional<TemplateSource> source = read_chat_template(folder);
  if (!source) return std::nullopt;
  ChatTemplate found(std::move(source->text), std::move(source->origin), tokenizer);
  if (std::optional<TemplateSource> other = read_tool_use_template(folder)) {
    found.for_tools_ =
        std::make_shared<const ChatTemplate>(std::move(other->text), std::move(other->origin), tokenizer);
  }
  return found;
}

std::string ChatTemplate::all_sources() const {
  return source_ + (for_tools_ ? for_tools_->source_ : "") + (usual_variables_ ? usual_variables_->dump() : "");
}

void ChatTemplate::set_usual_variables(const OrderedJson& variables) {
  usual_variables_ = std::make_shared<const OrderedJson>(variables);
}

std::string ChatTemplate::render(const OrderedJson& messages, bool add_generation_prompt) const {
  return render(messages, add_generation_prompt, OrderedJson::object());
}

std::string ChatTemplate::render(const OrderedJson& messages, bool add_generation_prompt, const OrderedJson& variables,
                                 std::vector<Range>* generated) const {
  if (!messages.is_array()) throw InputError("the messages must be a list, not {}", messages.type_name());
  if (!variables.is_object() && !variables.is_null()) {
    throw InputError("a template's variables must be an object, not {}", variables.type_name());
  }
  jinja::reset_budget();
  jinja::Dict scope = {{"tools", nullptr}, {"documents", nullptr}};  // transformers always defines these two.
  for (const auto& [role, token] : special_tokens_) scope.emplace_back(role, token);
  const auto is_given = [&](const char* name) { return variables.contains(name) && !variables[name].is_null(); };
  const bool has_tools = is_given("tools") || (usual_variables_ && usual_variables_->contains("tools"));
  const ChatTemplate& chosen = for_tools_ && has_tools ? *for_tools_ : *this;
  if (usual_variables_) {
    for (const auto& usual : usual_variables_->items()) scope.emplace_back(usual.key(), to_value(usual.value(), 0));
  }
  for (const auto& variable : variables.items()) scope.emplace_back(variable.key(), to_value(variable.value(), 0));
  scope.emplace_back("messages", to_value(messages, 0));
  scope.emplace_back("add_generation_prompt", add_generation_prompt);
  int line = 1;
  try {
    return jinja::evaluate(*chosen.statements_, scope, line, generated);
  } catch (const InputError& error) {
    rethrow_at(chosen.origin_, line, error);
  }
}

}  // namespace preftune::text
