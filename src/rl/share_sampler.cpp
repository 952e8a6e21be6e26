#include "rl/share_sampler.h"

#include <algorithm>

#include "base/secrets.h"
#include "base/timer.h"

namespace preftune::rl {
namespace {

std::string name_of(const job::EnvironmentSettings& environment) {
  if (environment.is_python()) return environment.factory.empty() ? "the key tools" : environment.factory;
  return fmt::format("environment_command `{}`", without_secrets(environment.command));
}

}  // namespace

ShareSampler::ShareSampler(generate::Engine& engine, generate::Pace& pace, Programs* programs,
                           const data::Batch& prompts, int64_t group, std::span<const generate::RequestPart> share)
    : engine_(engine), pace_(pace), programs_(programs), group_(group) {
  for (const auto& [index, samples] : share) {
    for (int64_t i = samples.begin; i < samples.end; ++i)
      samples_.push_back({prompts[index], static_cast<int64_t>(index) * group + i});
  }
}

// The samples have consecutive numbers.
void ShareSampler::submit(const data::Tokens& prompt, Range samples) {
  const Range ids = engine_.submit({prompt, samples_[samples.begin].number, static_cast<int>(samples.size())});
  for (int64_t i = 0; i < samples.size(); ++i) {
    samples_[samples.begin + i].sequence = ids.begin + i;
    of_sequence_.push_back(samples.begin + i);
  }
  running_ += samples.size();
}

// Runs a pass, and returns the samples whose turn it has ended.
std::vector<int64_t> ShareSampler::step() {
  if (programs_ != nullptr) programs_->advance();
  pace_.before_pass();
  std::vector<int64_t> stopped = engine_.step();
  for (int64_t& one : stopped) one = of_sequence_[one];
  running_ -= std::ssize(stopped);
  return stopped;
}

void ShareSampler::finish(int64_t index) {
  const Sample& sample = samples_[index];
  generate::Response response = engine_.release(sample.sequence);
  data::Example& done = finished_.emplace_back();
  data::Completion& completion = done.completions.emplace_back(data::Completion{
      .tokens = std::move(response.tokens),
      .loss_mask = std::move(response.sampled),
      .rollout = data::Rollout{
          .number = sample.number, .ended = response.ended, .sampler_logprobs = std::move(response.logprobs)}});
  if (!episodes_.empty()) {
    done.prompt = episodes_[index].prompt();
    completion.rollout->episode = episodes_[index].log();
  }
  if (programs_ != nullptr) programs_->finished(*sample.row, completion);
}

void ShareSampler::sample_turns() {
  for (Range part; part.end < std::ssize(samples_);) {
    part = {part.end, part.end + 1};
    while (part.end < std::ssize(samples_) && samples_[part.end].number == samples_[part.end - 1].number + 1 &&
           samples_[part.end].number % group_ > 0) {
      ++part.end;
    }
    submit(samples_[part.begin].row->prompt, part);
  }
  while (engine_.schedule()) {
    for (const int64_t index : step()) finish(index);
  }
}

// A group's episodes are opened together if they fit, so that they share their prompt. The first ones make up the
// cohorts, and later ones take the places that fall free.
void ShareSampler::open_episodes(const EpisodeSettings& settings, int64_t most_tokens, int64_t most_open,
                                 const RandomStream& random, Cohorts& cohorts) {
  std::vector<Range> parts;
  const int64_t room = std::min(std::ssize(samples_), std::ssize(finished_) + most_open);
  for (int64_t begin = std::ssize(episodes_), end = begin; begin < room; begin = end) {
    while (end < std::ssize(samples_) && end - begin < most_open && samples_[end].row == samples_[begin].row) ++end;
    if (end > room) break;
    parts.push_back({begin, end});
  }
  const bool are_first = episodes_.empty();
  for (int64_t part = 0; part < std::ssize(parts); ++part) {
    for (int64_t index = parts[part].begin; index < parts[part].end; ++index) {
      const Sample& sample = samples_[index];
      const Episode& episode =
          episodes_.emplace_back(settings, *sample.row, programs_->id_of(sample.number), most_tokens);
      // Of 31 bits, which every language holds exactly.
      const auto seed = static_cast<int64_t>(random.bits(sample.number / group_) >> 33);
      programs_->ask_environment(sample.number, episode.reset_request(seed));
      const int64_t cohort = std::ssize(parts) >= cohorts.count() ? part * cohorts.count() / std::ssize(parts)
                                                                  : index * cohorts.count() / parts.back().end;
      cohorts.add(index, are_first ? cohort : cohorts.count() - 1);
    }
  }
}

// Nothing if a program has failed.
std::optional<std::vector<std::string>> ShareSampler::await_answers(std::span<const int64_t> episodes) {
  std::vector<int64_t> numbers;
  for (const int64_t index : episodes) numbers.push_back(samples_[index].number);
  const Stopwatch watch;
  std::optional<std::vector<std::string>> answers = programs_->take_answers(numbers);
  for (; !answers && !programs_->has_failed(); answers = programs_->take_answers(numbers)) pace_.without_pass();
  waiting_seconds_ += watch.seconds();
  return answers;
}

void ShareSampler::resume(std::span<const int64_t> episodes, std::span<const std::string> answers,
                          const EpisodeSettings& settings) {
  std::vector<Range> fresh;  // Runs of episodes that begin with the same prompt.
  for (size_t i = 0; i < episodes.size(); ++i) {
    const int64_t index = episodes[i];
    Episode& episode = episodes_[index];
    const Sample& sample = samples_[index];
    try {
      if (!episode.has_prompt()) {
        const Episode* earlier = fresh.empty() ? nullptr : &episodes_[fresh.back().end - 1];
        episode.read_reset(answers[i], earlier);
        const bool follows = earlier != nullptr && fresh.back().end == index &&
                             samples_[index - 1].number + 1 == sample.number && earlier->prompt() == episode.prompt();
        if (!follows) fresh.push_back({index, index});
        ++fresh.back().end;
      } else if (const auto tokens = episode.read_step(answers[i], engine_.response(sample.sequence))) {
        engine_.append(sample.sequence, *tokens);
        ++running_;
      } else {
        finish(index);
      }
    } catch (const InputError& failure) {
      return programs_->fail({fmt::format("{} {}.", name_of(settings.environment), failure.what()), sample.number});
    }
  }
  for (const Range run : fresh) submit(episodes_[run.begin].prompt(), run);
}

void ShareSampler::sample_episodes(const EpisodeSettings& settings, int64_t most_tokens, int64_t most_open,
                                   const RandomStream& random) {
  Cohorts cohorts(settings.environment.cohorts);
  episodes_.reserve(samples_.size());
  while (finished_.size() < samples_.size()) {
    open_episodes(settings, most_tokens, most_open, random, cohorts);
    if (const std::vector<int64_t>& due = cohorts.next(); !due.empty()) {
      if (const auto answers = await_answers(due)) resume(due, *answers, settings);
      if (programs_->has_failed()) return;
    }
    cohorts.start_round(running_);
    while (!cohorts.is_round_over(running_) && engine_.schedule()) {
      for (const int64_t index : step()) {
        const Sample& sample = samples_[index];
        programs_->ask_environment(sample.number, episodes_[index].step_request(engine_.response(sample.sequence)));
        cohorts.add_after_turn(index);
      }
    }
  }
}

std::string ShareSampler::describe(int64_t number) const {
  const auto index = static_cast<size_t>(std::ranges::find(samples_, number, &Sample::number) - samples_.begin());
  return index < episodes_.size() ? episodes_[index].describe() : "";
}

}  // namespace preftune::rl
