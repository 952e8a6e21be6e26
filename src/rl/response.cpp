#include "rl/response.h"

#include <algorithm>
#include <span>

#include "base/ascii.h"
#include "data/conversation.h"
#include "hf/model_json.h"
#include "rl/json_line.h"

namespace preftune::rl {

bool has_response_template(const hf::ModelFiles& files) {
  nlohmann::ordered_json config = hf::json_of(files, hf::kTokenizerConfigFile);
  return !config["response_template"].is_null() || !config["response_schema"].is_null();
}

std::optional<Response> split_response(const text::Tokenizer& tokenizer, const data::Tokens& prompt,
                                       const data::Tokens& completion) {
  constexpr size_t kLongestOpening = 32;
  const std::string opening = tokenizer.decode(std::span(prompt).last(std::min(prompt.size(), kLongestOpening)), false);
  const std::string text = tokenizer.decode(completion, false);
  const auto plain = [&](std::string_view part) {
    return std::string(trimmed(tokenizer.decode(tokenizer.encode(part, false), true)));
  };
  for (const data::ReasoningTags& tags : data::kReasoningTags) {
    std::string_view rest = trimmed(text);
    if (rest.starts_with(tags.begin)) {
      rest.remove_prefix(tags.begin.size());
    } else if (!trimmed(opening).ends_with(tags.begin)) {
      continue;
    }
    const size_t end = rest.find(tags.end);
    return Response{plain(rest.substr(0, end)),
                    end == std::string_view::npos ? "" : plain(rest.substr(end + tags.end.size()))};
  }
  return std::nullopt;
}

std::string with_response(const std::string& sample, const Response& response) {
  using Json = nlohmann::ordered_json;
  Json line = Json::parse(sample);
  if (!line["prompt"].is_array()) return sample;
  line["completion"] = {{"reasoning_content", response.reasoning}, {"content", response.content}};
  return json_line(line);
}

}  // namespace preftune::rl
