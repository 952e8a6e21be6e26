#include "data/row_shapes.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/ascii.h"
#include "base/error.h"
#include "data/cells.h"
#include "data/columns.h"
#include "data/cutting.h"
#include "data/forms/adapt.h"
#include "data/forms/messages.h"
#include "data/left_out.h"
#include "data/ranking.h"

namespace preftune::data {
namespace {

using Json = nlohmann::ordered_json;

std::string_view describe(const Json& record, RowShape shape) {
  switch (shape) {
    case RowShape::kPair:
      return "a pair";
    case RowShape::kRanking:
      return "a ranking";
    case RowShape::kUnpaired:
      return "a labelled completion";
    case RowShape::kCompletion:
      if (whole_text_column(record, "").empty()) return "a prompt with a completion";
      return has_column(record, "messages") ? "a conversation" : "a text";
    case RowShape::kPrompt:
      break;
  }
  return "a prompt alone";
}

[[noreturn]] void refuse_shape(const Json& record, const DatasetSettings& settings) {
  const std::string lack =
      fmt::format("the objective needs {} ({})", columns_for(settings.shape), list_columns(record));
  const std::optional<RowShape> found = shape_of(record, "");
  if (!found) throw InputError("{}. Columns with other names can be mapped in dataset_columns", lack);
  std::string takers;
  for (const auto& [name, shape] : settings.objectives) {
    if (suits(record, shape, "")) takers += (takers.empty() ? ". Objectives that take such a row: " : ", ") + name;
  }
  if (settings.shape == RowShape::kCompletion && found == RowShape::kPair) {
    takers +=
        fmt::format(". To tune on the chosen completions, set {}",
                    has_column(record, "prompt") ? "dataset_columns: completion=chosen" : "dataset_text_field: chosen");
  }
  throw InputError("this is {}, but {}{}", describe(record, *found), lack, takers);
}

bool has_identical_answers(const Example& row) {
  return std::ranges::any_of(row.completions, [&](const Completion& one) {
    return std::ranges::count(row.completions, one.tokens, &Completion::tokens) > 1;
  });
}

float margin_of(const Json& record) {
  if (is_blank(column(record, "margin"))) return 0;
  const double margin = number_column(record, "margin");
  if (std::abs(margin) > std::numeric_limits<float>::max()) throw InputError("\"margin\" is too large");
  return static_cast<float>(margin);
}

bool says_nothing(const Json* answer) {
  const Json& last = answer->is_array() ? answer->back() : *answer;
  return last.is_string() ? is_blank(last) : is_blank(column(last, "content")) && !has_column(last, "tool_calls");
}

// A record that has only conversations is asked for their last answer.
Json prompt_to_answer(const Json& record) {
  if (const Json& prompt = column(record, "prompt"); !prompt.is_null()) {
    if (!ends_with_answer(prompt)) return prompt;
    throw InputError(
        "\"prompt\" ends with the assistant's turn, so there is nothing to answer. Remove that turn, or give the "
        "conversation as \"messages\", with no \"prompt\". To continue that turn, give the prompt as plain text");
  }
  if (column(record, "chosen").is_array() && column(record, "rejected").is_array()) {
    return shared_history({&text_column(record, "chosen"), &text_column(record, "rejected")});
  }
  const Json& messages = text_column(record, column(record, "messages").is_array() ? "messages" : "chosen");
  return messages.back()["role"] == "assistant" ? shared_history({&messages}) : messages;
}

// Beside a plain text, a "label" of 0 is a class, such as a review's sentiment.
bool is_labelled_bad(const Json& record, std::string_view whole_column) {
  const Json& label = column(record, "label");
  return (column(record, whole_column).is_string() ? truth_in(label) : label_in(label)) == false;
}

TextUse use_of(const DatasetSettings& settings) {
  if (settings.shape != RowShape::kCompletion) return {.is_scored = settings.shape == RowShape::kRanking};
  return {.is_imitated = true,
          .assistant_only = settings.assistant_only_loss,
          .trains_prompt = !settings.completion_only_loss};
}

class Shaper {
 public:
  Shaper(const Json& record, const RowEncoder& encoder, const DatasetSettings& settings)
      : record_(record),
        encoder_(encoder),
        settings_(settings),
        renderer_(record, encoder.chat_format(), use_of(settings)) {}

  ShapedRows shape() && {
    const bool pair = suits(record_, RowShape::kPair, "");
    switch (settings_.shape) {
      case RowShape::kPair:
        add_compared(pair_text());
        break;
      case RowShape::kRanking:
        pair ? add_pair_with_margin() : add_ranking();
        break;
      case RowShape::kUnpaired:
        pair && !has_column(record_, "completion") ? add_both_sides() : add_labelled();
        break;
      case RowShape::kCompletion:
        add_completion();
        break;
      case RowShape::kPrompt:
        add(renderer_.prompt());
        break;
    }
    if (shaped_.remarks.contains(Remark::kNoRoom)) return {.remarks = {Remark::kNoRoom}};
    return std::move(shaped_);
  }

 private:
  void note(Remark remark, bool holds = true) {
    if (holds && !shaped_.remarks.contains(remark)) shaped_.remarks.insert(remark);
  }

  RowText text_of(const Answers& answers) {
    note(Remark::kEmptyAnswer, std::ranges::any_of(answers, says_nothing));
    return renderer_.prompt_with(answers);
  }

  Example& add(Example row, const RowText& text) {
    note(Remark::kNoPrompt, text.prompt && row.prompt.size() == 1);
    note(Remark::kColumnLeftOut, leaves_out_column(record_, text, settings_.shape == RowShape::kCompletion));
    note(Remark::kToolsLeftOut, leaves_out_tools(record_, text, encoder_.chat_format()));
    const Cuts cuts = cut_to_fit(row, text, encoder_, settings_.limits, settings_.shape == RowShape::kRanking);
    note(Remark::kPromptCut, cuts.prompt);
    note(Remark::kAnswerCut, cuts.answer);
    note(Remark::kNoRoom, cuts.lacks_room);
    const int64_t room = settings_.positions - std::ssize(row.prompt);
    note(Remark::kBeyondPositions,
         room < 0 ||
             std::ranges::any_of(row.completions, [&](const Completion& answer) { return std::ssize(answer) > room; }));
    return shaped_.rows.emplace_back(std::move(row));
  }

  Example& add(const RowText& text) { return add(encoder_.encode_row(text), text); }

  Example& add_compared(const RowText& text) {
    Example row = encoder_.encode_row(text);
    const bool identical = has_identical_answers(row);
    Example& added = add(std::move(row), text);
    note(identical ? Remark::kIdentical : Remark::kIdenticalOnceCut, has_identical_answers(added));
    return added;
  }

  RowText pair_text() {
    note(Remark::kTiedPair, is_tied_pair(record_));
    return text_of({&text_column(record_, "chosen"), &text_column(record_, "rejected")});
  }

  RowText completion_text() {
    text_column(record_, "prompt");
    return text_of({&text_column(record_, "completion")});
  }

  void add_pair_with_margin() { add_compared(pair_text()).margin = margin_of(record_); }

  void add_ranking() {
    if (!is_blank(column(record_, "margin")))
      throw InputError("a ranking cannot have a \"margin\", which is for pairs");
    auto [replies, tied] = ranking_of(record_);
    note(Remark::kTiedReplies, tied);
    if (replies.size() < 2) return note(Remark::kSingleReply);
    note(Remark::kSpareReplies, std::ssize(replies) > settings_.max_replies);
    replies.resize(std::min(std::ssize(replies), settings_.max_replies));
    add_compared(text_of(replies)).ranked = true;
  }

  // Each side gets the tokens that it would have on a line of its own.
  void add_both_sides() {
    const RowText both = pair_text();
    std::vector<Example> sides = encoder_.encode_apart(both);
    for (const size_t side : {kChosen, kRejected}) {
      add(std::move(sides[side]), both.with_only(side)).desirable = side == kChosen;
    }
    const Example& chosen = shaped_.rows[kChosen];
    const Example& rejected = shaped_.rows[kRejected];
    note(both.whole[kChosen] == both.whole[kRejected] ? Remark::kIdentical : Remark::kIdenticalOnceCut,
         chosen.prompt == rejected.prompt && chosen.completions.front().tokens == rejected.completions.front().tokens);
  }

  void add_labelled() {
    const std::optional<bool> label = label_in(column(record_, "label"));
    if (!label) {
      throw InputError("\"label\" is {}, where true or false, or 1 or 0, is needed",
                       describe_value(column(record_, "label")));
    }
    const bool is_whole = !has_column(record_, "completion") ||
                          (!has_column(record_, "prompt") && column(record_, "completion").is_array());
    const std::string_view name = has_column(record_, "completion") ? "completion" : "messages";
    add(is_whole ? renderer_.last_turn_of(text_column(record_, name)) : completion_text()).desirable = *label;
  }

  void add_completion() {
    const std::string_view name = whole_text_column(record_, settings_.text_field);
    if (is_labelled_bad(record_, name)) return note(Remark::kUndesirable);
    RowText text = name.empty() ? completion_text() : renderer_.undivided(text_column(record_, name));
    if (settings_.assistant_only_loss && !text.is_templated() && !text.prompt) {
      throw InputError("assistant_only_loss needs a conversation, but the row is plain text");
    }
    // Of a plain prompt and completion, the assistant says the completion.
    const bool is_plain_answer = settings_.assistant_only_loss && !text.is_templated();
    if (!settings_.completion_only_loss && !is_plain_answer) text.prompt.reset();
    std::vector<bool>& scored = add(text).completions.front().loss_mask;
    const auto count = std::count(scored.begin(), scored.end(), true);
    if (count == std::ssize(scored)) {
      scored.clear();
    } else if (count == 0) {
      shaped_ = {.remarks = {Remark::kNothingScored}};
    }
  }

  const Json& record_;
  const RowEncoder& encoder_;
  const DatasetSettings& settings_;
  RowRenderer renderer_;
  ShapedRows shaped_;
};

// Text in such a column may name something else, such as an environment's container.
bool is_picture(const Json& value) {
  if (value.is_array()) return std::any_of(value.begin(), value.end(), is_picture);
  if (!value.is_string()) return value.is_object();
  const std::string name = lower_case(value.get<std::string>());
  const auto ends_it = [&](const char* ending) { return name.ends_with(ending); };
  return name.starts_with("data:image/") || name.starts_with("http://") || name.starts_with("https://") ||
         std::ranges::any_of(
             std::array{".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".heic", ".svg"},
             ends_it);
}

void refuse_pictures(const Json& record) {
  for (const std::string_view name : {"image", "images"}) {
    if (!is_picture(column(record, name))) continue;
    throw InputError(
        "\"{}\" holds an image, and only text can be trained. To train without it, leave the column out "
        "with dataset_select_columns",
        name);
  }
}

}  // namespace

ShapedRows shape_rows(Json record, const RowEncoder& encoder, const DatasetSettings& settings,
                      const ColumnMapping& mapping) {
  map_columns(record, mapping);
  refuse_pictures(record);
  // A reward program reads the record's own columns, with the prompt as the model got it.
  const bool prompts = settings.shape == RowShape::kPrompt;
  Json columns = prompts ? record : Json();
  FormTarget target = target_for(encoder);
  target.shape = settings.shape;
  target.text_field = settings.text_field;
  Adapted adapted = adapt(std::move(record), mapping, target);
  ShapedRows all{.remarks = std::move(adapted.remarks), .form = std::move(adapted.form)};
  for (Json& each : adapted.records) {
    if (!suits(each, settings.shape, settings.text_field)) refuse_shape(each, settings);
    if (prompts) {
      columns["prompt"] = prompt_to_answer(each);
      each["prompt"] = columns["prompt"];
    }
    ShapedRows shaped = Shaper(each, encoder, settings).shape();
    if (prompts && !shaped.rows.empty()) shaped.rows.front().columns = columns.dump();
    std::ranges::move(shaped.rows, std::back_inserter(all.rows));
    all.remarks.merge(shaped.remarks);
  }
  return all;
}

std::optional<RowShape> shape_of_record(Json record, const ColumnMapping& mapping, std::string_view text_field) {
  map_columns(record, mapping);
  const Adapted adapted = adapt(std::move(record), mapping, {.text_field = text_field});
  return adapted.records.empty() ? std::nullopt : shape_of(adapted.records.front(), text_field);
}

std::string_view columns_for(RowShape shape) {
  switch (shape) {
    case RowShape::kPair:
      return R"("chosen" and "rejected")";
    case RowShape::kRanking:
      return R"("chosen" and "rejected", or "prompt" and "replies")";
    case RowShape::kUnpaired:
      return R"("prompt", "completion" and "label", or "chosen" and "rejected")";
    case RowShape::kCompletion:
      return R"("prompt" and "completion", or "messages", or "text")";
    case RowShape::kPrompt:
      break;
  }
  return R"("prompt")";
}

}  // namespace preftune::data
