// A program that serves many requests at once, and answers them in any order: an environment_command, or the Python
// bridge. Each message is a JSON object with an "id". An answer with an "error" is a failure.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "job/reward_settings.h"
#include "rl/program_process.h"
#include "train/reward_error.h"

namespace preftune::rl {

// For messages.
struct ProgramNames {
  std::string key;      // The option.
  std::string subject;  // "environment_command `./game`"
  std::string advice;   // Whole sentences.
};

struct RequestError : train::RewardError {
  RequestError(const std::string& message, std::optional<int64_t> id) : RewardError("{}", message), id(id) {}

  std::optional<int64_t> id;  // Of the request that was answered wrongly, or else of the oldest that was not answered.
};

// One rank owns it. Nothing here communicates. After a RequestError it is of no use.
class RequestProgram {
 public:
  RequestProgram(const job::RewardCommandSettings& settings, ProgramNames names);
  ~RequestProgram();

  // `choice` picks the worker, modulo their number. Only ask() expects an answer.
  void ask(int64_t choice, int64_t id, std::string_view line);
  void tell(int64_t choice, std::string_view line) { workers_[choice % workers_.size()]->process.send(line); }
  bool busy() const;

  // Does not block. Returns the answers that have come, by their ids. Throws RequestError.
  std::vector<ProgramAnswer> advance();
  void add_streams(std::vector<pollfd>& streams) const;

 private:
  struct Worker {
    Worker(const std::string& key, const std::string& command) : process(key, command) {}

    ProgramProcess process;
    std::map<int64_t, int64_t> awaited;  // For each id, how many requests came before its.
  };

  ProgramAnswer take_answer(Worker& worker) const;
  [[noreturn]] void fail(Worker& worker, const std::string& fault) const;

  double timeout_;
  ProgramNames names_;
  int64_t asked_ = 0;
  std::vector<std::unique_ptr<Worker>> workers_;
};

}  // namespace preftune::rl
