// `preftune tokenize`: shows what the tokenizer and the chat template make of texts and conversations.
#pragma once

#include <filesystem>

namespace preftune {

// Answers each JSON line on standard input with one on standard output:
//   {"text": ...}                                      {"ids": [...], "decoded": ...}
//   {"messages": [...], "add_generation_prompt": ...}  {"text": ..., "ids": [...]}
// A bad line is answered with {"error": ...}. If `chat_template_file` is empty, the folder's template is used.
void run_tokenize(const std::filesystem::path& tokenizer_folder, const std::filesystem::path& chat_template_file);

}  // namespace preftune
