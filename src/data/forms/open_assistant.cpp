// Open-Assistant's trees, in which each of the user's messages has replies that people have ranked.
#include <algorithm>

#include "base/error.h"
#include "data/cells.h"
#include "data/columns.h"
#include "data/forms/form.h"
#include "data/forms/messages.h"

namespace preftune::data {
namespace {

using Json = nlohmann::ordered_json;

bool is_tree(const Json& node) {
  const Json& replies = column(node, "replies");
  return column(node, "text").is_string() &&
         (replies.is_array() && !replies.empty() ? replies[0].is_object() : has_column(node, "message_id"));
}

bool was_removed(const Json& node) { return column(node, "deleted") == true || column(node, "review_result") == false; }

const Json& text_of(const Json& node) {
  const Json& text = column(node, "text");
  if (!text.is_string()) throw InputError("a message of the tree has no \"text\"");
  return text;
}

class TreeWalk {
 public:
  explicit TreeWalk(const FormTarget& target) : target_(target) {}

  Adapted of(const Json& root) && {
    if (target_.as_listed) throw InputError("this is a tree of many prompts. Give each with its \"replies\" as a row");
    if (was_removed(root)) {
      left_out_ = true;
    } else {
      visit(root);
    }
    if (left_out_) adapted_.remarks.insert(Remark::kUnrankedReplies);
    if (adapted_.records.empty()) adapted_.remarks.insert(Remark::kSingleReply);
    return std::move(adapted_);
  }

 private:
  // The speakers alternate, from the user at the root.
  void visit(const Json& node) {
    const bool from_user = turns_.size() % 2 == 0;
    turns_.push_back(message(from_user ? "user" : "assistant", text_of(node)));
    std::vector<const Json*> replies;
    for (const Json& reply : column(node, "replies")) {
      left_out_ |= was_removed(reply);
      if (!was_removed(reply)) replies.push_back(&reply);
    }
    if (from_user) add_record(replies);
    for (const Json* reply : replies) visit(*reply);
    turns_.erase(turns_.size() - 1);
  }

  void add_record(std::vector<const Json*> replies) {
    const RowShape shape = target_.shape.value_or(RowShape::kRanking);
    Json record = Json::object();
    if (shape != RowShape::kPrompt) {
      // A reply that has no rival needs no rank.
      if (replies.size() > 1) {
        left_out_ |= std::erase_if(replies, [](const Json* reply) { return !has_column(*reply, "rank"); }) > 0;
        std::ranges::stable_sort(replies, {}, rank_of);
      }
      if (replies.size() < (shape == RowShape::kCompletion ? 1U : 2U)) return;
    }
    if (shape == RowShape::kCompletion) {
      record["completion"] = text_of(*replies.front());
    } else if (shape == RowShape::kRanking) {
      for (const Json* reply : replies) {
        record["replies"].push_back(text_of(*reply));
        record["ranks"].push_back(rank_of(reply));
      }
    } else if (shape != RowShape::kPrompt) {
      if (rank_of(replies.front()) == rank_of(replies.back())) {
        adapted_.remarks.insert(Remark::kNoPreference);
        return;
      }
      record = {{"chosen", text_of(*replies.front())}, {"rejected", text_of(*replies.back())}};
    }
    record["prompt"] = prompt_of(nullptr, turns_, target_);
    adapted_.records.push_back(std::move(record));
  }

  static double rank_of(const Json* reply) { return number_column(*reply, "rank"); }

  const FormTarget& target_;
  Adapted adapted_{.form = "Open-Assistant's trees"};
  Json turns_ = Json::array();
  bool left_out_ = false;
};

}  // namespace

std::optional<Adapted> adapt_open_assistant(Json& record, const FormTarget& target) {
  if (const Json& root = column(record, "prompt"); is_tree(root)) return TreeWalk(target).of(root);
  if (has_column(record, "prompt") || !is_tree(record)) return std::nullopt;
  if (has_column(record, "replies")) return TreeWalk(target).of(record);
  if (!target.shape || target.as_listed || !has_column(record, "message_tree_id")) return std::nullopt;
  throw InputError(
      "this is a single message of Open-Assistant's flat table, and rankings need whole trees. Set data_files to the "
      "data set's file that ends in ready.trees.jsonl.gz");
}

}  // namespace preftune::data
