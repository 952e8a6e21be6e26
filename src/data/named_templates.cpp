#include "data/named_templates.h"

#include <algorithm>
#include <array>
#include <filesystem>

#include "base/ascii.h"
#include "base/error.h"
#include "base/files.h"
#include "base/paths.h"
#include "data/cells.h"

namespace preftune::data {
namespace {

// From `start` on, these are Jinja expressions of a message's `role` and `text`. A part that is left empty writes
// nothing, or for a role refuses it.
struct Format {
  std::string_view names;
  std::string_view markers;  // The first ends a turn, unless `assistant` has the end token.
  std::string_view start;
  std::string_view system;
  std::string_view user;
  std::string_view assistant;
  std::string_view opening;  // Of an answer that is yet to come.
  std::string_view finish;   // Of a conversation that is over.
  std::string_view prefix;   // For want of a turn of its own, the system prompt as the first user's turn holds it.
  bool any_role = false;     // Other roles are written as `user` is.
};

constexpr std::string_view kChatMl = R"('<|im_start|>' + role + '\n' + text + '<|im_end|>\n')";
constexpr std::string_view kChatMlMarkers = "<|im_end|> <|im_start|>";
constexpr std::string_view kChatMlOpening = R"('<|im_start|>assistant\n')";
constexpr std::string_view kLlama3 =
    R"('<|start_header_id|>' + role + '<|end_header_id|>\n\n' + text | trim + '<|eot_id|>')";
constexpr std::string_view kPhi3 = R"('<|' + role + '|>\n' + text + '<|end|>\n')";
constexpr std::string_view kPhi3Markers = "<|end|> <|system|> <|user|> <|assistant|>";
constexpr std::string_view kRoleOpening = R"('<|assistant|>\n')";
constexpr std::string_view kZephyr = R"('<|' + role + '|>\n' + text + eos_token + '\n')";
constexpr std::string_view kOpenChat = R"('GPT4 Correct ' + role.title() + ': ' + text + '<|end_of_turn|>')";
constexpr std::string_view kParagraph = R"(text + '\n\n')";

// clang-format off
constexpr auto kFormats = std::to_array<Format>({
    {.names = "alpaca", .start = "bos_token", .system = "text",
     .user = R"(('' if loop.first else '\n\n') + '### Instruction:\n' + text)",
     .assistant = R"('\n\n### Response:\n' + text + eos_token)", .opening = R"('\n\n### Response:\n')"},
    {.names = "chatml", .markers = kChatMlMarkers, .system = kChatMl, .user = kChatMl, .assistant = kChatMl,
     .opening = kChatMlOpening, .any_role = true},
    {.names = "deepseek_v2", .markers = "<｜User｜> <｜Assistant｜>", .start = "bos_token", .system = kParagraph,
     .user = "'<｜User｜>' + text", .assistant = "'<｜Assistant｜>' + text + eos_token", .opening = "'<｜Assistant｜>'"},
    {.names = "gemma gemma2 gemma3", .markers = "<end_of_turn> <start_of_turn>", .start = "bos_token",
     .user = R"('<start_of_turn>user\n' + prefix + text | trim + '<end_of_turn>\n')",
     .assistant = R"('<start_of_turn>model\n' + text | trim + '<end_of_turn>\n')",
     .opening = R"('<start_of_turn>model\n')", .prefix = kParagraph},
    {.names = "llama2", .user = "bos_token + '[INST] ' + (prefix + text) | trim + ' [/INST]'",
     .assistant = "' ' + text | trim + ' ' + eos_token", .prefix = R"('<<SYS>>\n' + text + '\n<</SYS>>\n\n')"},
    {.names = "llama3", .markers = "<|eot_id|> <|start_header_id|> <|end_header_id|>", .start = "bos_token",
     .system = kLlama3, .user = kLlama3, .assistant = kLlama3,
     .opening = R"('<|start_header_id|>assistant<|end_header_id|>\n\n')", .any_role = true},
    {.names = "mistral mistral_v1 mistral_v0.1 mistral_v0.2", .start = "bos_token",
     .user = "' [INST] ' + prefix + text + ' [/INST]'", .assistant = "' ' + text + eos_token", .prefix = kParagraph},
    {.names = "mistral_v2v3 mistral_v0.3", .markers = "[INST] [/INST]", .start = "bos_token",
     .user = "'[INST] ' + prefix + text + '[/INST]'", .assistant = "' ' + text | trim + eos_token",
     .prefix = kParagraph},
    {.names = "mistral_v3_tekken", .markers = "[INST] [/INST]", .start = "bos_token",
     .user = "'[INST]' + prefix + text + '[/INST]'", .assistant = "text + eos_token", .prefix = kParagraph},
    {.names = "mixtral inst", .start = "bos_token", .user = "'[INST] ' + prefix + text + ' [/INST]'",
     .assistant = "text + eos_token", .prefix = kParagraph},
    {.names = "openchat", .markers = "<|end_of_turn|>", .start = "bos_token", .system = kOpenChat, .user = kOpenChat,
     .assistant = kOpenChat, .opening = "'GPT4 Correct Assistant:'", .any_role = true},
    {.names = "phi3", .markers = kPhi3Markers, .system = kPhi3, .user = kPhi3, .assistant = kPhi3,
     .opening = kRoleOpening, .finish = "eos_token"},
    {.names = "phi_3", .markers = kPhi3Markers, .start = "bos_token", .system = kPhi3, .user = kPhi3,
     .assistant = kPhi3, .opening = kRoleOpening},
    {.names = "phi_35 phi3.5", .markers = kPhi3Markers, .system = kPhi3, .user = kPhi3, .assistant = kPhi3,
     .opening = kRoleOpening},
    {.names = "qwen_25 qwen2.5", .markers = kChatMlMarkers,
     .start = R"('' if messages[0].role == 'system' else '<|im_start|>system\nYou are Qwen, created by Alibaba Cloud. )"
              R"(You are a helpful assistant.<|im_end|>\n')",
     .system = kChatMl, .user = kChatMl, .assistant = kChatMl, .opening = kChatMlOpening},
    // Only the last turn shows its reasoning, which is empty if it has none.
    {.names = "qwen3", .markers = kChatMlMarkers, .system = kChatMl, .user = kChatMl,
     .assistant = R"('<|im_start|>assistant\n' + ('<think>\n' + (message.reasoning_content or )"
                  R"((text.split('</think>')[0].split('<think>')[-1] if '</think>' in text else '')).strip('\n') + )"
                  R"('\n</think>\n\n' if loop.last else '') + (text.split('</think>')[-1].lstrip('\n') )"
                  R"(if loop.last or '</think>' in text else text) + '<|im_end|>\n')",
     .opening = R"('<|im_start|>assistant\n' + ('<think>\n\n</think>\n\n' if enable_thinking is false else ''))"},
    {.names = "zephyr", .system = kZephyr, .user = kZephyr, .assistant = kZephyr, .opening = kRoleOpening},
});
// clang-format on

std::string jinja_of(const Format& format, std::string_view assistant) {
  const auto write = [](std::string_view expression) { return fmt::format("{{{{- {} -}}}}", expression); };
  const auto refuse = [&](std::string_view what) {
    return write(fmt::format("raise_exception('This template cannot write ' + {})", what));
  };
  std::string text = "{%- if tools %}" + refuse("'tools'") + "{% endif %}\n";
  // Some tokenizers have no start token.
  if (!format.start.empty()) text += write(fmt::format("({}) or ''", format.start)) + "\n";
  text +=
      "{%- for message in messages %}\n"
      "  {%- if message.tool_calls %}" +
      refuse("'the tool calls of the role ' + message.role") +
      "{% endif %}\n"
      "  {%- set role = message.role %}\n"
      "  {%- set text = message.content if message.content is string else message.content | map(attribute='text') | "
      "join %}\n";
  if (!format.prefix.empty()) {
    std::string prefix(format.prefix);
    prefix.replace(prefix.find("text"), 4, "messages[0].content");
    text += "  {%- set prefix = " + prefix + " if loop.index0 == 1 and messages[0].role == 'system' else '' %}\n";
  }
  text += "  {%- if role == 'assistant' %}" + write(assistant) + "\n";
  text += format.prefix.empty() ? "  {%- elif role == 'system' %}" + write(format.system) + "\n"
                                : "  {%- elif role == 'system' and loop.first %}\n";
  text += (format.any_role ? "  {%- else %}" : "  {%- elif role == 'user' %}") + write(format.user) + "\n";
  if (!format.any_role) text += "  {%- else %}" + refuse("'the role ' + role") + "\n";
  text += "  {%- endif %}\n{%- endfor %}\n";
  if (!format.opening.empty()) text += "{%- if add_generation_prompt %}" + write(format.opening) + "{% endif %}\n";
  if (!format.finish.empty()) text += "{%- if not add_generation_prompt %}" + write(format.finish) + "{% endif %}\n";
  return text;
}

TemplateChoice choice_of(const Format& format, std::string_view name) {
  TemplateChoice choice{.source = jinja_of(format, format.assistant),
                        .origin = fmt::format("the chat template {}", name),
                        .markers = split_words(format.markers)};
  std::string assistant(format.assistant);
  if (assistant.find("eos_token") != std::string::npos) return choice;
  choice.end_of_turn = choice.markers.front();
  assistant.insert(assistant.rfind(choice.end_of_turn) + choice.end_of_turn.size(), "' + eos_token + '");
  Format closed = format;
  closed.finish = {};  // Each answer has its end token now.
  choice.source_with_end = jinja_of(closed, assistant);
  return choice;
}

// "phi_3" is axolotl's, which is not Phi-3's own, so a name as it is spelt comes before one that is like it.
const Format* find_format(std::string_view name) {
  for (const bool loosely : {false, true}) {
    const auto plain = [&](std::string text) {
      if (loosely) std::erase_if(text, [](char letter) { return letter == '-' || letter == '_'; });
      return text;
    };
    for (const Format& format : kFormats) {
      for (const std::string& known : split_words(format.names)) {
        if (same_word(plain(known), plain(std::string(name)))) return &format;
      }
    }
  }
  return nullptr;
}

}  // namespace

TemplateChoice choose_template(const std::string& value) {
  constexpr std::string_view kFallback = "tokenizer_default_fallback_";
  // A model's folder may well be named as its template is.
  if (is_here(value) && !is_folder(value)) {
    TemplateChoice choice{.source = read_file(value), .origin = value};
    if (trimmed(choice.source).empty())
      throw InputError("chat_template: {} is empty. Write a Jinja template into it, or remove the key.", value);
    return choice;
  }
  if (value.empty() || value == "tokenizer_default") return {.is_fallback = true};
  const bool is_fallback = value.starts_with(kFallback);
  const std::string name = value.substr(is_fallback ? kFallback.size() : 0);
  if (const Format* format = find_format(name)) {
    TemplateChoice choice = choice_of(*format, name);
    choice.is_fallback = is_fallback;
    return choice;
  }
  if (value.find("{{") != std::string::npos || value.find("{%") != std::string::npos)
    return {.source = value, .origin = "chat_template"};
  std::string names;
  for (const Format& format : kFormats) names += split_words(format.names).front() + ", ";
  throw InputError("chat_template: {:.200} is not a file, a template's text, or one of the names {}tokenizer_default.",
                   value, names);
}

}  // namespace preftune::data
