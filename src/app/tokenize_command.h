// `preftune tokenize`: shows what the tokenizer and the chat template make of texts and conversations.
#pragma once

#include <filesystem>
#include <string>

namespace preftune::app {

// Answers each JSON line on standard input with one on standard output:
//   {"text": ...}                                      {"ids": [...], "decoded": ...}
//   {"messages": [...], "add_generation_prompt": ...}  {"text": ..., "ids": [...]}
// A bad line is answered with {"error": ...}. `template_value` is what the key chat_template takes.
void run_tokenize(const std::filesystem::path& tokenizer_folder, const std::string& template_value);

}  // namespace preftune::app
