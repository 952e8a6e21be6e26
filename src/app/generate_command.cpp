#include <unistd.h>

#include <iostream>
#include <nlohmann/json.hpp>
#include <optional>
#include <sstream>

#include "app/commands.h"
#include "app/read_settings.h"
#include "app/sampling_options.h"
#include "base/output.h"
#include "data/files/json_lines.h"
#include "generate/completion_text.h"
#include "generate/generator.h"
#include "train/folder_files.h"
#include "train/gpu_check.h"
#include "train/loaded_model.h"

namespace preftune {
namespace {

using Json = nlohmann::ordered_json;

constexpr int64_t kSequences = 16;
// More lines are read than can run at once, so that some can take the place of those that finish early.
constexpr int64_t kLinesPerSequence = 4;

class Answerer {
 public:
  Answerer(const World& world, const Options& options, const RuntimeSettings& runtime, const ModelSettings& model,
           GenerationSettings settings)
      : options_(options),
        runtime_(world, runtime),
        source_(open_model(world, model)),
        settings_(std::move(settings)),
        samples_(static_cast<int>(options.integer("num_generations"))),
        random_(RandomStream(model.seed).fork("sampling")) {
    world.together([&] { settings_.fit_to_model(end_tokens(source_.files, tokenizer()), source_.config.vocabulary); });
    check_gpu(runtime_, [&](const OperationObserver& observer) { dry_run(observer); });
    model_.emplace(runtime_, source_);
    runtime_.announce();
  }

  void answer_flag() {
    std::vector<Request> requests;
    world().together([&] {
      const bool chat = options_.text("apply_chat_template") == "auto" ? source_.encoder->chat_template() != nullptr
                                                                       : options_.boolean("apply_chat_template");
      requests.push_back(request(encode(options_.text("prompt"), chat, "--prompt"), 0));
    });
    // A file or a pipe gets the answer's own bytes.
    const auto print = isatty(STDOUT_FILENO) != 0 ? print_result : print_verbatim;
    answer(requests, [&](const std::string& text, const Tokens&) { print(text, "\n"); });
  }

  void answer_lines() {
    std::ios::sync_with_stdio(false);  // So that the stream can tell whether more input is waiting.
    int64_t line_number = 0;
    int64_t prompt_number = 0;
    for (std::string lines = read_lines(); !lines.empty(); lines = read_lines()) {
      std::vector<Request> requests;
      world().together([&] {
        std::istringstream stream(lines);
        for (std::string line; std::getline(stream, line);) {
          ++line_number;
          if (line.find_first_not_of(" \t\r") != std::string::npos)
            requests.push_back(request(parse(line, line_number), prompt_number++));
        }
      });
      answer(requests, [](const std::string& text, const Tokens& tokens) {
        print_result(Json{{"completion", text}, {"completion_ids", tokens}}.dump());
      });
    }
  }

 private:
  const World& world() const { return runtime_.world(); }
  const Tokenizer& tokenizer() const { return source_.encoder->tokenizer(); }
  int64_t sequences() const { return settings_.most_sequences.value_or(kSequences); }

  // The prompts are not known yet, so it takes one as long as a prefill pass.
  void dry_run(const OperationObserver& observer) const {
    auto owned = std::make_unique<ShapeBackend>(runtime_.machine().rates, observer);
    ShapeBackend& backend = *owned;
    Device device(std::move(owned), runtime_.device().compute_type());
    double sent = 0;
    const Mesh mesh(
        world().size(), runtime_.layout().mesh(), runtime_.mesh().tensor.rank(),
        [&](int size, int /*stride*/) { return backend.imagine_group(size, runtime_.machine().in_node, sent); });
    LoadedModel model({device, mesh, runtime_.layout()}, Blueprint(source_));
    const int64_t prompt = CacheLimits().prefill_tokens;
    for (const int64_t at_once : {sequences(), int64_t{1}})
      rehearse_generation(model.decoder, device, mesh, settings_, cache_limits(settings_, at_once, prompt, samples_),
                          prompt);
  }

  // One line, and as many more as are waiting, up to a batch. So a program that awaits each answer gets it.
  std::string read_lines() const {
    std::string lines;
    world().on_first_rank([&] {
      std::string line;
      for (int64_t count = 0; count < kLinesPerSequence * sequences() * runtime_.mesh().data.size(); ++count) {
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
        throw InputError("dynamic or longrope scaling is supported up to {} tokens; lower max_new_tokens", *longest);
      }
      return tokens;
    } catch (const InputError& failure) {
      throw InputError("{}: {}.", place, failure.what());
    }
  }

  Request request(Tokens prompt, int64_t number) const { return {std::move(prompt), number * samples_, samples_}; }

  // Calls print(text, completion) on the first rank, for each sample in order.
  template <class Print>
  void answer(const std::vector<Request>& requests, const Print& print) {
    int64_t longest = 0;
    int64_t all_slots = 0;
    for (const Request& request : requests) {
      longest = std::max(longest, std::ssize(request.prompt));
      all_slots += std::ssize(request.prompt) + samples_ * settings_.max_new_tokens;
    }
    CacheLimits limits = cache_limits(settings_, sequences(), longest, samples_);
    limits.slots = std::min(limits.slots, all_slots);
    const Generation generation =
        generate_everywhere(model_->decoder, runtime_.device(), runtime_.mesh(), requests, settings_, limits, random_);
    for (size_t i = 0; world().is_first() && i < generation.completions.size(); ++i) {
      const Tokens& tokens = generation.completions[i].tokens;
      print(completion_text(tokenizer(), requests[i / samples_].prompt, tokens), tokens);
    }
  }

  const Options& options_;
  Runtime runtime_;
  ModelSource source_;
  std::optional<LoadedModel> model_;
  GenerationSettings settings_;
  int samples_;
  RandomStream random_;
};

}  // namespace

void run_generate(const World& world, const Options& options) {
  ModelSettings model;
  GenerationSettings settings;
  world.together([&] {
    model = model_settings(options);
    settings = generation_settings(options);
  });
  Answerer answerer(world, options, runtime_settings(options), model, settings);
  if (options.given("prompt")) {
    answerer.answer_flag();
  } else {
    answerer.answer_lines();
  }
}

}  // namespace preftune
