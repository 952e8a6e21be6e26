#include "report/answers_file.h"

#include <unistd.h>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"
#include "base/paths.h"
#include "report/sample_line.h"

namespace preftune::report {
namespace {

using Json = nlohmann::ordered_json;

std::string line_of(const text::Tokenizer& tokenizer, const data::Example& row, const data::Completion& completion,
                    bool is_greedy, bool has_rewards) {
  Json fields{{"greedy", is_greedy}};
  add_sample_fields(fields, tokenizer, row, completion, has_rewards);
  fields["completion_ids"] =
      data::Tokens(completion.tokens.begin() + std::ssize(rest_of_prompt(completion)), completion.tokens.end());
  return with_columns(Json::parse(row.columns), fields).dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace

AnswersFile::AnswersFile(std::filesystem::path path) : path_(std::move(path)) {
  check_is_free();
  const std::filesystem::path folder = std::filesystem::absolute(path_).parent_path();
  if (!is_folder(folder) || access(folder.c_str(), W_OK) != 0)
    throw InputError("answers_file: {} is no folder that can be written to. Make it, or choose another.",
                     folder.string());
}

void AnswersFile::check_is_free() const {
  if (std::filesystem::exists(std::filesystem::symlink_status(path_)))
    throw InputError("answers_file: {} exists already. Remove it, or choose another name.", path_.string());
}

void AnswersFile::write(const text::Tokenizer& tokenizer, std::span<const data::Example> rows,
                        std::span<const data::Example> greedy, bool has_rewards) const {
  std::string text;
  for (size_t i = 0; i < rows.size(); ++i) {
    if (!greedy.empty()) text += line_of(tokenizer, greedy[i], greedy[i].completions.front(), true, has_rewards);
    for (const data::Completion& one : rows[i].completions)
      text += line_of(tokenizer, rows[i], one, false, has_rewards);
  }
  check_is_free();
  write_file(path_, text);
}

}  // namespace preftune::report
