// The `preftune` program: picks the command, and gives it its options.
#include <algorithm>
#include <array>

#include "app/batch_job.h"
#include "app/commands.h"
#include "app/pinned_commits.h"
#include "app/tokenize_command.h"
#include "app/training_libraries.h"
#include "base/output.h"
#include "base/words.h"
#include "cli/command_line.h"
#include "cli/completion.h"
#include "cli/exit_status.h"
#include "cli/help.h"
#include "cli/source_options.h"
#include "hf/resolve_model.h"
#include "parallel/agreement.h"
#include "parallel/build_id.h"
#include "runtime/same_files.h"
#include "train/stop_request.h"
#include "version/build_facts.h"
#include "version/version.h"

namespace preftune::app {
namespace {

struct CommandEntry {
  std::string_view name;
  cli::Command command;
  std::string_view arguments;
  std::string_view summary;
  void (*run)(const parallel::World&, const cli::Options&);
};

void tokenize(const parallel::World& world, const cli::Options& options) {
  world.on_first_rank([&] {
    run_tokenize(hf::resolve_model(options.required("tokenizer_name_or_path"), "", hf::ModelParts::kTokenizer),
                 options.text("chat_template"));
  });
}

// All ranks must agree on whether there is an eval set, though only the first need see the data.
cli::Options with_test_splits(const parallel::World& world, cli::Options options) {
  if (world.size() == 1 || (options.command() & cli::kRecipe) == 0) return options;
  std::string marks;
  world.on_first_rank([&] {
    for (const bool is_found : cli::find_test_splits(options)) marks += is_found ? '1' : '0';
  });
  std::vector<bool> found;
  for (const char mark : world.all().broadcast_text(marks)) found.push_back(mark == '1');
  options.set_test_splits(std::move(found));
  return options;
}

void start_training(const parallel::World& world, const cli::Options& options) {
  train_as_batch_job(world, options, [&](const cli::Options& asked) {
    run_train(world, with_test_splits(world, with_pinned_commits(world, asked)));
  });
}

constexpr std::array kCommands{
    CommandEntry{"train", cli::kTrain, "[RECIPE.yaml] [--key value ...]", "Tunes a model.", start_training},
    CommandEntry{"plan", cli::kPlan, "[RECIPE.yaml] --ranks N (--gpu NAME | --device_memory SIZE) [--json]",
                 "Says whether and how a job fits, from config.json alone.", run_plan},
    CommandEntry{"eval", cli::kEval, "[RECIPE.yaml] [--key value ...]",
                 "Prints the objective's metrics on the eval set, or else on all, as JSON.", run_eval},
    CommandEntry{"score", cli::kScore, "--model_name_or_path MODEL --dataset_name FILE",
                 "Prints a reward model's scores for each row, as JSON lines.", run_score},
    CommandEntry{"data", cli::kData, "[RECIPE.yaml] [--dump]",
                 "Checks the rows, and shows them as the model will see them.", run_data},
    CommandEntry{"generate", cli::kGenerate, "--model_name_or_path MODEL [--prompt TEXT]",
                 "Samples a completion to the prompt, or to each JSON line {\"prompt\": ...} on standard input.",
                 run_generate},
    CommandEntry{"tokenize", cli::kTokenize, "--tokenizer FOLDER [--chat_template FILE]",
                 "Tokenizes each JSON line {\"text\": ...} or {\"messages\": [...]} on standard input.", tokenize},
    CommandEntry{"fetch", cli::kFetch, "NAME", "Downloads a model into the Hugging Face cache, and prints its folder.",
                 nullptr},
    CommandEntry{"doctor", cli::kDoctor, "[--device cpu|cuda] [--collectives mpi|nccl]",
                 "Tests the hosts, the kernels and the collectives, and says what to try for a hang.", run_doctor},
};

std::string overview() {
  std::string text = "preftune post-trains language models. It runs alone, or under mpirun or srun.\n\n";
  for (const CommandEntry& entry : kCommands) {
    text += fmt::format("  preftune {} {}\n      {}\n", entry.name, entry.arguments, entry.summary);
  }
  return text +
         "  preftune-merge CHECKPOINT OUT [--merge_lora]\n"
         "      Turns a checkpoint, or an adapter and its base, into a Hugging Face folder.\n"
         "\n`preftune COMMAND --help` lists a command's options, and `preftune options` all of them.\n"
         "`preftune --version` describes this build, and `preftune completion` prints a completion script for bash.";
}

std::string completion_script() {
  std::vector<std::pair<std::string_view, cli::Command>> commands;
  commands.reserve(kCommands.size());
  for (const CommandEntry& entry : kCommands) commands.emplace_back(entry.name, entry.command);
  return cli::bash_completion(commands, "options completion help --help --version");
}

[[noreturn]] void refuse_command(const std::string& word) {
  if (word == "merge") throw InputError("\"merge\" is not a command. Run the program preftune-merge.");
  if (std::ranges::count(split_words(cli::option_named("objective", cli::kTrain)->words), word) > 0)
    throw InputError("\"{0}\" is not a command. Run preftune train --objective {0}.", word);
  std::vector<std::string> names;
  names.reserve(kCommands.size());
  for (const CommandEntry& entry : kCommands) names.emplace_back(entry.name);
  const std::optional<std::string> nearest = cli::nearest_name(word, names);
  throw InputError("{}{}\n\n{}", word.empty() ? "a command is missing." : fmt::format("\"{}\" is not a command.", word),
                   nearest ? fmt::format(" Did you mean {}?", *nearest) : "", overview());
}

struct Request {
  cli::Options options;
  std::string hub_name;
};

Request read_request(const CommandEntry& entry, const std::vector<std::string>& arguments) {
  const cli::CommandLine line(entry.command, arguments);
  if ((entry.command & cli::kRecipe) != 0) return {line.recipe_and_flags()};
  const size_t count = entry.command == cli::kFetch ? 1 : 0;
  const std::vector<std::string>& words = line.words(count, count, entry.arguments);
  return {line.options(), words.empty() ? "" : words.front()};
}

void require_same_start(const parallel::World& world, const CommandEntry& entry, const cli::Options& options) {
  if (world.size() == 1) return;
  const parallel::World::Phase phase(world, "starting");
  parallel::require_same(world,
                         {{"the version", version::kBuild.version}, {"the build id", parallel::build_id(&kCommands)}},
                         "build", "Install one build where all hosts see it.");
  parallel::Facts recipe{{"the command", std::string(entry.name)}};
  for (const cli::OptionGroup& group : cli::option_groups()) {
    for (const cli::Option& option : group.options) {
      // Hosts may differ in their memory, and the smallest counts.
      if ((option.commands & entry.command) == 0 || option.name == "device_memory") continue;
      recipe[std::string(option.name)] = fmt::format("\"{}\"", options.shown(option.name));
    }
  }
  parallel::require_same(world, recipe, "recipe", "Give every rank the same flags and the same recipe file.");
  for (const char* name :
       {"model_name_or_path", "ref_model_name_or_path", "reward_model_path", "teacher_model_name_or_path",
        "lora_model_dir", "tokenizer_name_or_path", "chat_template", "reward_model_chat_template"}) {
    if (options.given(name)) runtime::require_same_files(world, options.text(name));
  }
}

void run_command(const parallel::World& world, const CommandEntry& entry, const Request& request) {
  const auto& [options, hub_name] = request;
  require_same_start(world, entry, options);
  if (entry.command == cli::kFetch) {
    run_fetch(world, options, hub_name);
  } else {
    // Training first pins the data's commit.
    entry.run(world, entry.command == cli::kTrain ? options : with_test_splits(world, options));
  }
}

// The answer to a question about the program itself, which needs no MPI.
std::optional<std::string> answer(const std::string& word, const CommandEntry* entry,
                                  const std::vector<std::string>& rest) {
  if (word == "--version") return version::version_report(training_libraries());
  if (word == "completion") return completion_script();
  if (word == "options") return cli::options_reference();
  if (word == "help" || cli::asks_for_help({word})) return overview() + "\n";
  if (entry == nullptr || !cli::asks_for_help(rest)) return std::nullopt;
  return fmt::format("preftune {} {}\n\n{}\n{}", entry->name, entry->arguments, entry->summary,
                     cli::options_help(entry->command));
}

int run(const std::string& word, const std::vector<std::string>& rest) {
  const auto* found = std::ranges::find(kCommands, word, &CommandEntry::name);
  const CommandEntry* entry = found == kCommands.end() ? nullptr : found;
  if (const std::optional<std::string> text = answer(word, entry, rest)) {
    print_result(*text, "");
    return 0;
  }
  if (word == "train") train::listen_for_stop_requests();
  std::optional<Request> request;
  return parallel::World::run([&](const parallel::World& world) { run_command(world, *entry, *request); },
                              [&](double& timeout) {
                                if (entry == nullptr) refuse_command(word);
                                request = read_request(*entry, rest);
                                timeout = request->options.number("collective_timeout");
                              });
}

}  // namespace
}  // namespace preftune::app

int main(int argc, char** argv) {
  return preftune::cli::exit_status_after(
      [&] { return preftune::app::run(argc > 1 ? argv[1] : "", {argv + std::min(argc, 2), argv + argc}); });
}
