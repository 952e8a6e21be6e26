#include <array>

#include "app/read_settings.h"
#include "base/error.h"

namespace preftune {
namespace {

using enum ValueKind;

// clang-format off
constexpr auto kSampling = std::to_array<Option>({
    {"prompt", kText, "", kGenerate, "One prompt, whose answer is printed as text."},
    {"apply_chat_template", kWord, "auto", kGenerate,
     "Treat a string prompt as a user's message. auto: do so for --prompt, if the model has a chat template.",
     "auto true false"},
    {"max_new_tokens", kSize, "256", kGenerate, "The most tokens in an answer.", "", "max_completion_length"},
    {"do_sample", kBoolean, "true", kGenerate, "false always picks the likeliest token, as temperature 0 does."},
    {"temperature", kNonNegative, "1", kGenerate, "Divides the logits."},
    {"top_k", kCount, "0", kGenerate, "If positive, sample only from so many of the likeliest tokens."},
    {"top_p", kShare, "1", kGenerate, "Sample only from the likeliest tokens that hold this much probability."},
});
// clang-format on

}  // namespace

std::span<const Option> sampling_options() { return kSampling; }

}  // namespace preftune
