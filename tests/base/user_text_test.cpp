#include <gmock/gmock.h>
#include <pwd.h>
#include <unistd.h>

#include <cstdlib>

#include "base/home_folder.h"
#include "base/printable.h"
#include "base/secrets.h"

namespace preftune {
namespace {

TEST(WithoutSecrets, TakesOutEachValueHoweverItIsQuoted) {
  for (const auto& [command, shown] : std::initializer_list<std::pair<const char*, const char*>>{
           {"API_KEY=abc python r.py", "API_KEY=<redacted> python r.py"},
           {"env db_password='a b;c' MyToken=\"d \\\" e\" r", "env db_password=<redacted> MyToken=<redacted> r"},
           {"export SECRET=a\\ b;r", "export SECRET=<redacted>;r"},
           {"r --api-key=abc --level=3", "r --api-key=<redacted> --level=3"},
           {"env \"PGPASSWORD=a b\" r", "env \"PGPASSWORD=<redacted> r"},
           {"sh -c \"cd x; KEY=\\\"a b\\\" r\"", "sh -c \"cd x; KEY=<redacted> r\""},
           {"KEY=$(echo a b) TOKEN=${T:-a b} r", "KEY=<redacted> TOKEN=<redacted> r"},
           {"KEY='$abc' TOKEN=$T-abc r", "KEY=<redacted> TOKEN=<redacted> r"},
           {"r http://judge/?token=a=b&n=1", "r http://judge/?token=<redacted>&n=1"},
           {"r KEY='never closed", "r KEY=<redacted>"}}) {
    EXPECT_EQ(without_secrets(command), shown);
    EXPECT_EQ(without_secrets(shown), shown);
  }
}

TEST(WithoutSecrets, LeavesWhatIsNoSecret) {
  for (const char* command : {"", "=", "python key.py --level=3", "KEY= r", "A_KEY=$A B_KEY=\"${B}\" r",
                              "TOKENIZERS_PARALLELISM=false r --tokenizer=gpt2"}) {
    EXPECT_EQ(without_secrets(command), command);
  }
}

TEST(SecretsIn, AreAsTheProgramGetsThem) {
  EXPECT_THAT(secrets_in("A_KEY='abc' B_TOKEN=de\"fg\" r"), testing::ElementsAre("defg", "abc"));
  EXPECT_THAT(secrets_in("sh -c 'A_KEY=abc B_KEY=def r'"), testing::IsSupersetOf({"abc", "def"}));
  ASSERT_EQ(setenv("MINE", "ghi", 1), 0);
  EXPECT_THAT(secrets_in("A_KEY=$MINE r"), testing::ElementsAre("ghi"));
}

TEST(Printable, EscapesWhatATerminalWouldObeyAndNothingElse) {
  EXPECT_EQ(printable(std::string("\x1b[2J\r\a\x7f\0", 8)), "\\u001b[2J\\u000d\\u0007\\u007f\\u0000");
  EXPECT_EQ(printable("\xC2\x9B \x9B \xE2\x82"), "\\u009b \\x9b \\xe2\\x82");
  EXPECT_EQ(printable("a\tb\n\\ é € 🙂 \u00a0"), "a\tb\n\\ é € 🙂 \u00a0");
}

TEST(ExpandHome, ReplacesOnlyALeadingTilde) {
  ASSERT_EQ(setenv("HOME", "/home/me", 1), 0);
  EXPECT_EQ(expand_home("~"), "/home/me");
  EXPECT_EQ(expand_home("~/a/~"), "/home/me/a/~");
  for (const char* path : {"", "a/~/b", "./~", "~no such user/a"}) EXPECT_EQ(expand_home(path), path);
  if (const passwd* user = getpwuid(getuid())) {
    const std::string expected = std::string(user->pw_dir) + "/a";
    EXPECT_EQ(expand_home("~" + std::string(user->pw_name) + "/a"), expected);
  }
}

}  // namespace
}  // namespace preftune
