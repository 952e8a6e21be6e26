#include "data/forms/messages.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "data/cells.h"
#include "data/columns.h"

namespace preftune::data {
namespace {

using Json = nlohmann::ordered_json;

constexpr auto kRoles = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"user", "user"},
    {"human", "user"},
    {"prompter", "user"},
    {"assistant", "assistant"},
    {"gpt", "assistant"},
    {"chatgpt", "assistant"},
    {"bing", "assistant"},
    {"bard", "assistant"},
    {"bot", "assistant"},
    {"chatbot", "assistant"},
    {"ai", "assistant"},
    {"model", "assistant"},
    {"function_call", "assistant"},
    {"system", "system"},
    {"developer", "developer"},
    {"tool", "tool"},
    {"function", "tool"},
    {"function_response", "tool"},
    {"tool_response", "tool"},
    {"observation", "tool"},
});

class Respeller {
 public:
  explicit Respeller(const ColumnMapping& mapping) : mapping_(mapping) {}

  bool saw_sharegpt() const { return saw_sharegpt_; }

  bool is_conversation(const Json& value) const {
    const auto is_message = [&](const Json& item) {
      return role_of(item).is_string() && (!content_of(item).is_null() || has_column(item, "tool_calls"));
    };
    return value.is_array() ? !value.empty() && std::all_of(value.begin(), value.end(), is_message) : is_message(value);
  }

  // Text that spells JSON is taken for a conversation only if it could hardly be anything else.
  bool is_surely_conversation(const Json& value) const {
    const auto has_known_role = [&](const Json& item) {
      const auto& given = role_of(item).get_ref<const std::string&>();
      return mapping_.roles.contains(given) ||
             std::ranges::any_of(kRoles, [&](auto role) { return same_word(role.first, given); });
    };
    return value.is_array() && is_conversation(value) && std::all_of(value.begin(), value.end(), has_known_role);
  }

  bool holds(const Json& conversation, const Json& content) const {
    const auto says = [&](const Json& item) { return content_of(item) == content; };
    return conversation.is_array() && std::any_of(conversation.begin(), conversation.end(), says);
  }

  void respell(Json& value) {
    if (value.is_object() && is_conversation(value)) value = Json::array({std::move(value)});
    if (!value.is_array()) return;
    for (Json& item : value) respell_message(item);
  }

 private:
  static const Json& field(const Json& item, std::initializer_list<std::string_view> names) {
    const auto* const found = std::ranges::find_if(names, [&](auto name) { return has_column(item, name); });
    return column(item, found == names.end() ? *names.begin() : *found);
  }
  const Json& role_of(const Json& item) const { return field(item, {mapping_.role_field, "role", "from"}); }
  const Json& content_of(const Json& item) const {
    return field(item, {mapping_.content_field, "content", "value", "text"});
  }

  void respell_message(Json& item) {
    if (!role_of(item).is_string()) return;
    const bool usual =
        item.contains("role") && &item["role"] == &role_of(item) &&
        (content_of(item).is_null() || (item.contains("content") && &item["content"] == &content_of(item)));
    const auto given = role_of(item).get<std::string>();
    if (usual && mapping_.roles.empty() && (given == "user" || given == "assistant" || given == "system")) return;
    saw_sharegpt_ |= has_column(item, "from");
    Json content = content_of(item);
    const auto* const known = std::ranges::find_if(kRoles, [&](auto role) { return same_word(role.first, given); });
    const auto mapped = mapping_.roles.find(given);
    item["role"] = mapped != mapping_.roles.end() ? mapped->second : known != kRoles.end() ? known->second : given;
    if (same_word(given, "function_call")) {
      item["tool_calls"] = tool_calls_in(content);
      content = "";
    }
    if (!content.is_null()) item["content"] = std::move(content);
  }

  // LLaMA-Factory's are JSON text: a name and arguments, or a list of such.
  static Json tool_calls_in(const Json& content) {
    Json functions = content.is_string() ? structure_in(content) : content;
    if (functions.is_object()) functions = Json::array({std::move(functions)});
    if (!functions.is_array()) throw InputError("a \"function_call\" message holds no JSON object");
    Json calls = Json::array();
    for (Json& function : functions) calls.push_back({{"type", "function"}, {"function", std::move(function)}});
    return calls;
  }

  const ColumnMapping& mapping_;
  bool saw_sharegpt_ = false;
};

}  // namespace

bool respell_messages(Json& record, const ColumnMapping& mapping, std::string_view text_field) {
  Respeller respeller(mapping);
  const bool may_be_cells = !column(record, "prompt").is_array();
  for (const std::string_view name : std::initializer_list<std::string_view>{
           "prompt", "chosen", "rejected", "completion", "messages", "conversations", "conversation", text_field}) {
    Json* const value = name.empty() ? nullptr : find_column(record, name);
    if (value == nullptr) continue;
    if (Json spelt = may_be_cells ? structure_in(*value) : Json(); respeller.is_surely_conversation(spelt)) {
      // A plain prompt may ask for JSON that looks like a conversation. One that is its own repeats the prompt.
      const Json& prompt = column(record, "prompt");
      if (name == "prompt" || !prompt.is_string() || respeller.holds(spelt, prompt)) *value = std::move(spelt);
    }
    // An Open-Assistant tree has a role and a text too.
    if (!has_column(*value, "message_id") && !has_column(*value, "replies")) respeller.respell(*value);
  }
  if (Json* const replies = find_column(record, replies_column(record)); replies != nullptr && replies->is_array()) {
    for (Json& reply : *replies) {
      if (reply.is_array()) respeller.respell(reply);
    }
  }
  return respeller.saw_sharegpt();
}

Json message(std::string_view role, Json content) { return {{"role", role}, {"content", std::move(content)}}; }

bool opens_with(const Json& value, std::string_view role) {
  if (!value.is_array() || value.empty()) return false;
  const Json& first = column(value[0], "role");
  return first.is_string() && first.get_ref<const std::string&>() == role;
}

std::string_view history_column(const Json& record) {
  for (const std::string_view name : {"messages", "conversations", "conversation"}) {
    const Json& turns = column(record, name);
    if (turns.is_array() && !turns.empty() && has_column(turns.front(), "role")) return name;
  }
  return "";
}

bool ends_with_answer(const Json& value) {
  return value.is_array() && value.size() > 1 && column(value.back(), "role") == "assistant";
}

Json take_last_turn(Json& turns) {
  Json last = Json::array({std::move(turns.back())});
  turns.erase(turns.size() - 1);
  return last;
}

}  // namespace preftune::data
