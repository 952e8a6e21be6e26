// What the user is told of a row.
#pragma once

#include <cstdint>
#include <string_view>

namespace preftune::data {

enum class Remark : uint8_t {
  kPromptCut,
  kAnswerCut,
  kNoPrompt,
  kIdentical,         // Two completions have the same tokens.
  kIdenticalOnceCut,  // They have once they are truncated.
  kTiedPair,
  kTiedReplies,      // All but the first of the tied replies are dropped.
  kSpareReplies,     // Those beyond max_replies are dropped.
  kSingleReply,      // The row is dropped.
  kNothingScored,    // The row is dropped.
  kNoPreference,     // The row is dropped.
  kUnrankedReplies,  // Those are dropped.
  kEmptyAnswer,
  kPlainTranscript,
  kUndesirable,  // The row is dropped.
  kNoRoom,       // The row is dropped.
  kBeyondPositions,
  kColumnLeftOut,
  kToolsLeftOut,
};

struct Warning {
  std::string_view what;  // Follows "3 rows have". Empty if the remark calls for no warning.
  std::string_view outcome;
};

Warning warning_for(Remark remark);

}  // namespace preftune::data
