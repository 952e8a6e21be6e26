#include "data/remark.h"

namespace preftune::data {

Warning warning_for(Remark remark) {
  switch (remark) {
    case Remark::kPromptCut:
    case Remark::kAnswerCut:
      break;
    case Remark::kNoPrompt:
      return {"no prompt, or one of a single token",
              "If a column holds it, map that to \"prompt\" in dataset_columns."};
    case Remark::kIdentical:
      return {"identical completions", "Such rows are kept."};
    case Remark::kIdenticalOnceCut:
      return {"completions that are identical after truncation", "Such rows are kept. Raise max_length."};
    case Remark::kTiedPair:
      return {"a tie between the two completions", "Such rows are kept."};
    case Remark::kTiedReplies:
      return {"a tie between replies", "Only the first of tied replies is kept."};
    case Remark::kSpareReplies:
      return {"more replies than max_replies", "The best are kept."};
    case Remark::kSingleReply:
      return {"only one reply to rank, or none", "Such rows are dropped."};
    case Remark::kNothingScored:
      return {"no token of the assistant's within max_length", "Such rows are dropped. Raise max_length."};
    case Remark::kNoPreference:
      return {"a tie, so neither completion is the chosen one", "Such rows are dropped."};
    case Remark::kUnrankedReplies:
      return {"replies that were deleted or never ranked", "Such replies are left out."};
    case Remark::kEmptyAnswer:
      return {"a completion with no text", "Such rows are kept, and the completion is its EOS token."};
    case Remark::kUndesirable:
      return {"a \"label\" that reads as false", "Such rows are dropped. The objective kto learns from them."};
    case Remark::kNoRoom:
      return {"a prompt that cannot be truncated to fit",
              "Such rows are dropped. Raise max_length or max_prompt_length."};
    case Remark::kBeyondPositions:
      return {"more tokens than the model's max_position_embeddings", "Such rows are kept. max_length truncates them."};
    case Remark::kColumnLeftOut:
      return {"a column such as question, input, context, choices, history or reasoning that the model does not see",
              "Such rows are kept. Add the column with dataset_formats, or leave it out with dataset_select_columns."};
    case Remark::kToolsLeftOut:
      return {"tools or tool calls that the model does not see",
              "Such rows are kept. Tools need a conversation, and a chat_template that shows them."};
    case Remark::kPlainTranscript:
      return {"a transcript that is used as plain text, as in TRL", "For the chat template, set dataset_as_messages."};
  }
  return {};
}

}  // namespace preftune::data
