#include <unistd.h>

#include <iostream>
#include <nlohmann/json.hpp>
#include <optional>
#include <sstream>

#include "app/commands.h"
#include "app/read_settings.h"
#include "app/sampling_settings.h"
#include "base/output.h"
#include "data/files/json_lines.h"
#include "generate/completion_text.h"
#include "generate/generator.h"
#include "report/sample_line.h"
#include "session/session.h"

namespace preftune::app {
namespace {

using Json = nlohmann::ordered_json;

constexpr int64_t kSequences = 16;
// More lines are read than can run at once, so that some can take the place of those that finish early.
constexpr int64_t kLinesPerSequence = 4;

class Answerer {
 public:
  Answerer(session::Session& session, load::LoadedModel& model, const cli::Options& options,
           generate::GenerationSettings settings, uint64_t seed)
      : options_(options),
        runtime_(session.runtime()),
        source_(session.models().policy),
        model_(model),
        settings_(std::move(settings)),
        samples_(static_cast<int>(options.integer("num_generations"))),
        random_(RandomStream(seed).fork("sampling")) {}

  void answer_flag() {
    std::vector<generate::Request> requests;
    world().run_and_agree([&] {
      const bool chat = options_.text("apply_chat_template") == "auto" ? source_.encoder->chat_template() != nullptr
                                                                       : options_.boolean("apply_chat_template");
      requests.push_back(request(encode({{"prompt", options_.text("prompt")}}, chat, "--prompt"), 0));
    });
    // A file or a pipe gets the answer's own bytes.
    const auto print = isatty(STDOUT_FILENO) != 0 ? print_result : print_verbatim;
    answer(requests, [&](size_t, const std::string& text, const data::Tokens&) { print(text, "\n"); });
  }

  void answer_lines() {
    std::ios::sync_with_stdio(false);  // So that the stream can tell whether more input is waiting.
    int64_t line_number = 0;
    int64_t prompt_number = 0;
    for (std::string lines = read_lines(); !lines.empty(); lines = read_lines()) {
      std::vector<generate::Request> requests;
      std::vector<Json> rows;
      world().run_and_agree([&] {
        std::istringstream stream(lines);
        for (std::string line; std::getline(stream, line);) {
          const std::string place = fmt::format("standard input, line {}", ++line_number);
          if (line.find_first_not_of(" \t\r") == std::string::npos) continue;
          rows.push_back(parse(line, place));
          requests.push_back(
              request(encode(rows.back(), options_.boolean("apply_chat_template"), place), prompt_number++));
        }
      });
      answer(requests, [&](size_t index, const std::string& text, const data::Tokens& tokens) {
        const Json fields{{"completion", text}, {"completion_ids", tokens}};
        print_result((options_.boolean("keep_columns") ? report::with_columns(rows[index], fields) : fields).dump());
      });
    }
  }

 private:
  const parallel::World& world() const { return runtime_.world(); }
  const text::Tokenizer& tokenizer() const { return source_.encoder->tokenizer(); }
  int64_t sequences() const { return settings_.most_sequences.value_or(kSequences); }

  // One line, and as many more as are waiting, up to a batch. So a program that awaits each answer gets it.
  std::string read_lines() const {
    std::string lines;
    world().on_first_rank([&] {
      std::string line;
      for (int64_t count = 0; count < kLinesPerSequence * sequences() * runtime_.mesh().sampling.size(); ++count) {
        if ((count > 0 && std::cin.rdbuf()->in_avail() <= 0) || !std::getline(std::cin, line)) break;
        lines += line + "\n";
      }
    });
    return world().all().broadcast_text(lines);
  }

  static Json parse(const std::string& line, const std::string& place) {
    try {
      return data::parse_json_line(line);
    } catch (const InputError& failure) {
      throw InputError("{}: {}. Each line needs the form {{\"prompt\": ...}}.", place, failure.what());
    }
  }

  // The chat template gets the row's "tools" and "chat_template_kwargs", as in training.
  data::Tokens encode(Json row, bool as_message, const std::string& place) const {
    try {
      if (Json& prompt = row["prompt"]; as_message && prompt.is_string())
        prompt = Json::array({Json{{"role", "user"}, {"content", prompt}}});
      data::Tokens tokens = source_.encoder->encode_prompt(row);
      const auto longest = source_.config.longest_text;
      if (longest && std::ssize(tokens) + settings_.max_new_tokens > *longest) {
        throw InputError("dynamic or longrope scaling is supported up to {} tokens; lower max_new_tokens", *longest);
      }
      return tokens;
    } catch (const InputError& failure) {
      throw InputError("{}: {}.", place, failure.what());
    }
  }

  generate::Request request(data::Tokens prompt, int64_t number) const {
    return {std::move(prompt), number * samples_, samples_};
  }

  // Calls print(request, text, completion) on the first rank, for each sample in order.
  template <class Print>
  void answer(const std::vector<generate::Request>& requests, const Print& print) {
    int64_t longest = 0;
    int64_t all_pages = 0;
    for (const generate::Request& request : requests) {
      longest = std::max(longest, std::ssize(request.prompt));
      all_pages +=
          generate::pages_for(std::ssize(request.prompt)) + samples_ * generate::pages_for(settings_.max_new_tokens);
    }
    generate::CacheLimits limits = generate::cache_limits(settings_, sequences(), longest, samples_);
    limits.pages = std::min(limits.pages, all_pages);
    const generate::Generation generation = generate::generate_everywhere(
        model_.decoder, runtime_.device(), runtime_.mesh(), requests, settings_, limits, random_);
    for (size_t i = 0; world().is_first() && i < generation.completions.size(); ++i) {
      const data::Tokens& tokens = generation.completions[i].tokens;
      print(i / samples_, generate::completion_text(tokenizer(), requests[i / samples_].prompt, tokens), tokens);
    }
  }

  const cli::Options& options_;
  const runtime::Runtime& runtime_;
  const load::ModelSource& source_;
  load::LoadedModel& model_;
  generate::GenerationSettings settings_;
  int samples_;
  RandomStream random_;
};

}  // namespace

void run_generate(const parallel::World& world, const cli::Options& options) {
  load::ModelSettings model;
  generate::GenerationSettings settings;
  world.run_and_agree([&] {
    model = model_settings(options);
    settings = generation_settings(options);
  });
  const runtime::RuntimeSettings runtime = runtime_settings(options);
  session::Session session(world, runtime, model);
  settings = job::generation_for(world, session.models().policy, settings);
  session.start_generating(runtime.layout, settings, settings.most_sequences.value_or(kSequences),
                           options.integer("num_generations"));
  train::FrozenModel policy = session.load_frozen_policy({});
  session.runtime().announce();
  Answerer answerer(session, policy.model, options, settings, model.seed);
  if (options.given("prompt")) {
    answerer.answer_flag();
  } else {
    answerer.answer_lines();
  }
}

}  // namespace preftune::app
