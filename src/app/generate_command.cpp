

#include <iostream>
#include <nlohmann/json.hpp>
#include <sstream>

#include "app/commands.h"
#include "app/read_settings.h"
#include "base/output.h"
#include "data/json_lines.h"
#include "generate/generator.h"
#include "train/folder_files.h"
#include "train/loaded_model.h"

namespace preftune {
namespace {

using Json = nlohmann::ordered_json;

constexpr size_t kPromptsPerDataRank = 16;

class Answerer {
 public:
  Answerer(const World& world, const Options& options, const RuntimeSettings& runtime, const ModelSettings& model)
      : options_(options), runtime_(world, runtime), source_(open_model(world, model)), model_(runtime_, source_) {
    world.together([&] {
      settings_ = {.sampling = {.temperature = options.boolean("do_sample") ? options.number("temperature") : 0,
                                .top_k = options.integer("top_k"),
                                .top_p = options.number("top_p")},
                   .max_new_tokens = options.integer("max_new_tokens"),
                   .end_tokens = end_tokens(source_.files, tokenizer()),
                   .seed = model.seed};
    });
    runtime_.announce();
  }

  void answer_flag() {
    std::vector<Prompt> prompts;
    world().together([&] {
      const bool chat = options_.text("apply_chat_template") == "auto" ? source_.encoder->chat_template() != nullptr
                                                                       : options_.boolean("apply_chat_template");
      prompts.push_back({encode(options_.text("prompt"), chat, "--prompt"), 0});
    });
    const std::vector<Tokens> completions = complete(prompts);
    if (world().is_first()) print_result(text_of(prompts[0].tokens, completions[0]));
  }

  void answer_lines() {
    std::ios::sync_with_stdio(false);  // So that the stream can tell whether more input is waiting.
    int64_t line_number = 0;
    int64_t prompt_number = 0;
    for (std::string lines = read_lines(); !lines.empty(); lines = read_lines()) {
      std::vector<Prompt> prompts;
      world().together([&] {
        std::istringstream stream(lines);
        for (std::string line; std::getline(stream, line);) {
          ++line_number;
          if (line.find_first_not_of(" \t\r") != std::string::npos)
            prompts.push_back({parse(line, line_number), prompt_number++});
        }
      });
      const std::vector<Tokens> completions = complete(prompts);
      for (size_t i = 0; world().is_first() && i < prompts.size(); ++i) {
        print_result(
            Json{{"completion", text_of(prompts[i].tokens, completions[i])}, {"completion_ids", completions[i]}}
                .dump());
      }
    }
  }

 private:
  const World& world() const { return runtime_.world(); }
  const Tokenizer& tokenizer() const { return source_.encoder->tokenizer(); }

  // One line, and as many more as are waiting, up to a batch. So a program that awaits each answer gets it.
  std::string read_lines() const {
    std::string lines;
    world().on_first_rank([&] {
      std::string line;
      for (size_t count = 0; count < kPromptsPerDataRank * runtime_.mesh().data.size(); ++count) {
        if ((count > 0 && std::cin.rdbuf()->in_avail() <= 0) || !std::getline(std::cin, line)) break;
        lines += line + "\n";
      }
    });
    return world().all().broadcast_text(lines);
  }

  Tokens parse(const std::string& line, int64_t number) const {
    const std::string place = fmt::format("standard input, line {}", number);
    Json row;
    try {
      row = parse_json_line(line);
    } catch (const InputError& failure) {
      throw InputError("{}: {}. Each line needs the form {{\"prompt\": ...}}.", place, failure.what());
    }
    return encode(row["prompt"], options_.boolean("apply_chat_template"), place);
  }

  Tokens encode(const Json& prompt, bool as_message, const std::string& place) const {
    try {
      const Json message{{"role", "user"}, {"content", prompt}};
      Tokens tokens =
          source_.encoder->encode_prompt(as_message && prompt.is_string() ? Json::array({message}) : prompt);
      const auto longest = source_.config.longest_text;
      if (longest && std::ssize(tokens) + settings_.max_new_tokens > *longest) {
        throw InputError("dynamic rope scaling is supported up to {} tokens; lower max_new_tokens", *longest);
      }
      return tokens;
    } catch (const InputError& failure) {
      throw InputError("{}: {}.", place, failure.what());
    }
  }

  // The data ranks each take a share of the prompts.
  std::vector<Tokens> complete(const std::vector<Prompt>& prompts) {
    const Axis& data = runtime_.mesh().data;
    const Range mine = split(std::ssize(prompts), data.size(), data.rank());
    const Json own = generate(model_.decoder, std::span(prompts).subspan(mine.begin, mine.size()), settings_);
    data.host().wait_for_all();
    std::vector<Tokens> completions;
    for (const std::string& part : data.host().all_gather_text(own.dump())) {
      for (const Json& completion : Json::parse(part)) completions.push_back(completion.get<Tokens>());
    }
    return completions;
  }

  // Decoded after its prompt, because some tokenizers drop the space at the start of a text.
  std::string text_of(const Tokens& prompt, const Tokens& completion) const {
    Tokens whole = prompt;
    whole.insert(whole.end(), completion.begin(), completion.end());
    const std::string before = tokenizer().decode(prompt, true);
    const std::string after = tokenizer().decode(whole, true);
    return after.starts_with(before) ? after.substr(before.size()) : tokenizer().decode(completion, true);
  }

  const Options& options_;
  Runtime runtime_;
  ModelSource source_;
  LoadedModel model_;
  GenerationSettings settings_;
};

}  // namespace

void run_generate(const World& world, const Options& options) {
  ModelSettings model;
  world.together([&] { model = model_settings(options); });
  Answerer answerer(world, options, runtime_settings(options), model);
  if (options.given("prompt")) {
    answerer.answer_flag();
  } else {
    answerer.answer_lines();
  }
}

}  // namespace preftune
