#include "rl/reward_command.h"

#include <fcntl.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <thread>

#include "rl/reward_answer.h"
#include "rl/reward_sample.h"
#include "support/scratch_folder.h"

namespace preftune::rl {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using Samples = std::vector<std::string>;

constexpr double kPatient = 60;

std::string for_each_line(const std::string& body) { return "while read -r line; do " + body + "; done"; }

// One whose answers are plain numbers.
struct Program {
  explicit Program(job::RewardCommandSettings settings) : command(std::in_place, std::move(settings)) {}

  std::vector<double> score(const Samples& samples) {
    std::vector<double> rewards(samples.size());
    for (int64_t number = 0; const std::string& sample : samples) command->submit(number++, sample);
    while (command->busy()) {
      for (const auto& [number, line] : command->advance())
        rewards[number] = RewardAnswer::parse(line).value().rewards.at(0).second;
      std::vector<pollfd> streams;
      command->add_streams(streams);
      wait_for_any(streams, 0.01);
    }
    command->refuse_surplus();
    return rewards;
  }
  void finish() { command->finish(); }

  std::optional<RewardCommand> command;
};

std::vector<double> score(const std::string& command, const Samples& samples, int workers = 1) {
  return Program({command, workers, kPatient}).score(samples);
}

template <class... Parts>
auto FailsWith(const Parts&... parts) {
  return testing::ThrowsMessage<train::RewardError>(testing::AllOf(HasSubstr(parts)...));
}

// A process that nobody reaps stays listed, in the state Z.
bool ends(const std::string& id) {
  for (int attempt = 0; attempt < 2000; ++attempt, std::this_thread::sleep_for(std::chrono::milliseconds(10))) {
    std::string status;
    std::getline(std::ifstream("/proc/" + id + "/stat"), status);
    if (status.empty() || status.find(") Z ") != std::string::npos) return true;
  }
  return false;
}

TEST(RewardSample, IsOneLineOfJsonWithTheRowsColumns) {
  EXPECT_EQ(reward_sample(R"({"prompt": [{"role": "user"}], "level": 3})", "a\n\"$(b)\" \xC3\xA9 \xFF"),
            R"x({"prompt":[{"role":"user"}],"level":3,"completion":"a\n\"$(b)\" \u00e9 \ufffd"})x");
}

TEST(RewardAnswer, IsANumberOrNullOrAnObjectOfThose) {
  using testing::IsNan;
  using testing::Pair;
  EXPECT_THAT(RewardAnswer::parse("null").value().rewards, ElementsAre(Pair("", IsNan())));
  EXPECT_THAT(RewardAnswer::parse(R"({"b": 2, "a": null})").value().rewards,
              ElementsAre(Pair("b", 2), Pair("a", IsNan())));
  for (const char* bad : {"None", R"({"a": "1"})", R"({"a": true})", R"({"a": 1e39})", R"({"a": NaN})", R"({"": 1})",
                          R"({"a": {"b": 1}})", R"({"a": 1} 2)", R"({"preftune": {"metrics": 1}})"}) {
    EXPECT_FALSE(RewardAnswer::parse(bad)) << bad;
  }
}

TEST(RewardCommand, IsStartedOnceAndStays) {
  Program counter({for_each_line("echo $((n += line))"), 1, kPatient});
  EXPECT_THAT(counter.score(Samples{"1", "2"}), ElementsAre(1, 3));
  EXPECT_THAT(counter.score({}), ElementsAre());
  EXPECT_THAT(counter.score(Samples{"4"}), ElementsAre(7));
}

TEST(RewardCommand, TakesNumbersAsProgramsWriteThem) {
  EXPECT_THAT(score("cat", {"-1.5e-1", " +2 \r", ".5"}), ElementsAre(-0.15, 2, 0.5));
}

// The first sample is answered only once the last has been, which takes a second worker that is given all the others.
TEST(RewardCommand, ASlowSampleHoldsUpNoOtherAndTheOrderIsKept) {
  const ScratchFolder folder;
  const std::string body = fmt::format(
      "if [ $line = 1 ]; then until [ -e {0} ]; do sleep 0.01; done; fi; echo $line; [ $line != 5 ] || touch {0}",
      (folder.path() / "last").string());
  EXPECT_THAT(score(for_each_line(body), {"1", "2", "3", "4", "5"}, 2), ElementsAre(1, 2, 3, 4, 5));
}

TEST(RewardCommand, FullPipesDoNotDeadlockAndErrorOutputReachesTheLog) {
  testing::internal::CaptureStderr();
  EXPECT_THAT(score("seq 30000 >&2; " + for_each_line("echo ${#line}") + "; printf goodbye >&2",
                    {std::string(200'000, 'x'), "ab"}),
              ElementsAre(200'000, 2));
  EXPECT_THAT(testing::internal::GetCapturedStderr(),
              testing::EndsWith("reward_command: 30000\nreward_command: goodbye\n"));
}

TEST(RewardCommand, TheProgramKnowsNothingOfTheJob) {
  ASSERT_EQ(setenv("PMIX_RANK", "1", 1) + setenv("OMPI_COMM_WORLD_SIZE", "2", 1) + setenv("USERS_OWN", "4", 1), 0);
  const int inherited = fcntl(STDERR_FILENO, F_DUPFD, 50);
  const Samples probes{"echo $((PMIX_RANK + OMPI_COMM_WORLD_SIZE + USERS_OWN))",
                       fmt::format("test -e /proc/$$/fd/{} || test -e /proc/$$/fd/3; echo $?", inherited),
                       "echo $(($(cut -d ' ' -f 5 /proc/$$/stat) == $$))", "kill -s USR1 $$; echo 7"};
  EXPECT_THAT(score(for_each_line("eval \"$line\""), probes), ElementsAre(4, 1, 1, 7));
  close(inherited);
}

TEST(RewardCommand, AFailureShowsTheSampleAndTheErrorOutput) {
  const auto scoring = [](const std::string& command) {
    return [command] { score(command, {"first", "second " + std::string(100'000, 'x') + " its end"}); };
  };
  EXPECT_THAT(scoring("read -r a; echo 1; echo it broke >&2; exit 3"),
              FailsWith("status 3", "second", "its end", "    it broke"));
  EXPECT_THAT(scoring("kill -s KILL $$"), FailsWith("signal 9", "first", "no error output"));
  EXPECT_THAT(scoring("./no-such-program"), FailsWith("status 127", "not found"));
  for (const char* answer : {"nan", "-inf", "1e39", "", "1 2", "good", "[1]"}) {
    EXPECT_THAT(scoring(for_each_line(fmt::format("echo why >&2; echo '{}'", answer))),
                FailsWith(fmt::format("\"{}\", which is not a finite number", answer), "first", "    why"));
  }
  EXPECT_THAT(scoring(for_each_line("printf '1\\n2\\n'")), FailsWith("\"2\" after its answer", "first"));
  EXPECT_THAT(scoring("tr '\\0' x </dev/zero"), FailsWith("xxx", "not a finite number"));
}

TEST(RewardCommand, ASurplusLineIsFoundWheneverItComes) {
  const auto whole_run = [](const std::string& command) {
    return [command] {
      Program program({command, 1, kPatient});
      program.score(Samples{"1", "2"});
      program.score(Samples{"3"});
      program.finish();
    };
  };
  EXPECT_NO_THROW(whole_run("cat")());
  for (const std::string& command : {std::string("echo 0; cat"), std::string("cat; echo 0"), std::string("cat; echo"),
                                     for_each_line("echo 1; sleep 0.05; echo 2"),
                                     for_each_line("sleep 0.05; echo 1; [ $line != 2 ] || { sleep 0.05; echo 1; }"),
                                     for_each_line("echo 1; [ $line != 3 ] || { sleep 0.3; echo 1; }")}) {
    EXPECT_THAT(whole_run(command), FailsWith("surplus line")) << command;
  }
}

TEST(RewardCommand, AnAnswerToASampleThatWasNotReadIsRefused) {
  EXPECT_THAT([] { score("sleep 0.3; echo 1; sleep 1", {"first"}); }, FailsWith("\"1\" before", "surplus line"));
}

// Were the death not seen, the failure would be the timeout's.
TEST(RewardCommand, ADeathIsSeenThoughAChildKeepsTheOutputOpen) {
  EXPECT_THAT([] { score("sleep 600 & read -r a; exit 3", {"first"}); }, FailsWith("status 3", "first"));
  EXPECT_THAT([] { score("sleep 600 & read -r a; echo 1; kill -s KILL $$", {"first", "second"}); },
              FailsWith("signal 9", "second"));
  EXPECT_THAT(score("sleep 600 & read -r a; echo 1", {"first"}), ElementsAre(1));
}

TEST(RewardCommand, TheHubsTokenIsInheritedOnlyIfTheCommandNamesIt) {
  ASSERT_EQ(setenv("HF_TOKEN", "1", 1) + setenv("HUGGING_FACE_HUB_TOKEN", "2", 1), 0);
  const Samples probe{"echo $((HF_TOKEN + HUGGING_FACE_HUB_TOKEN))"};
  const std::string program = for_each_line("eval \"$line\"");
  EXPECT_THAT(score(program, probe), ElementsAre(0));
  EXPECT_THAT(score("MY_HF_TOKEN=4; HF_TOKEN_PATH=x; " + program, probe), ElementsAre(0));
  EXPECT_THAT(score("HF_TOKEN=$HF_TOKEN; " + program, probe), ElementsAre(1));
}

TEST(RewardCommand, SecretsReachNeitherTheLogNorAFailure) {
  for (const char* leak :
       {"echo \"bad $API_KEY\" >&2", "echo $API_KEY", "set -x; OTHER_KEY=$API_KEY",
        "printf '%1995s%s%3000s' '' $API_KEY '' >&2", "printf '%2005s%s%3000s' '' $API_KEY '' >&2"}) {
    testing::internal::CaptureStderr();
    EXPECT_THAT(
        [&] { score(fmt::format("API_KEY='made-up-1234'; read -r a; {}", leak), {"first"}); },
        testing::ThrowsMessage<train::RewardError>(testing::AllOf(
            HasSubstr("API_KEY=<redacted>;"), testing::Not(HasSubstr("made")), testing::Not(HasSubstr("1234")))));
    EXPECT_THAT(testing::internal::GetCapturedStderr(), testing::Not(testing::ContainsRegex("made|1234"))) << leak;
  }
}

TEST(RewardCommand, AProgramThatHangsIsEndedWithAllThatItStarted) {
  Program hanging({"sleep 600 & read -r a; echo $!; read -r a; printf 1; wait", 1, 1});
  const auto helper = static_cast<int>(hanging.score(Samples{"first"}).front());
  EXPECT_THAT([&] { hanging.score(Samples{"second"}); }, FailsWith("within 1 s", "flush", "second"));
  hanging.command.reset();
  EXPECT_TRUE(ends(std::to_string(helper)));
}

TEST(RewardCommand, TheProgramEndsWhenTheRankIsKilled) {
  const ScratchFolder folder;
  const auto killed = [&] {
    Program deaf({"read -r a; echo $$; exec sleep 600", 1, kPatient});
    folder.write("id", fmt::format("{:.0f}", deaf.score(Samples{"x"}).front()));
    return raise(SIGKILL);
  };
  ASSERT_EXIT(killed(), testing::KilledBySignal(SIGKILL), "");
  EXPECT_TRUE(ends(read_file(folder.path() / "id")));
}

}  // namespace
}  // namespace preftune::rl
