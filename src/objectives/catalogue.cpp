#include "objectives/catalogue.h"

namespace preftune {

const ObjectiveKind& objective_kind(const std::string& name) {
  static const std::map<std::string, ObjectiveKind> kinds{{"orpo", {RowShape::kPair}},
                                                          {"dpo", {RowShape::kPair, 0.001}},
                                                          {"cpo", {RowShape::kPair}},
                                                          {"kto", {RowShape::kUnpaired, 0.001}},
                                                          {"sft", {RowShape::kCompletion, 0.001}},
                                                          {"reward", {RowShape::kRanking, 0}},
                                                          {"ppo", {RowShape::kPrompt, 0}},
                                                          {"grpo", {RowShape::kPrompt, 0.001}}};
  return kinds.at(name);
}

std::unique_ptr<Objective> make_objective(const ObjectiveSettings& settings) {
  return settings.name == "orpo" ? make_orpo(settings) : make_dpo(settings);
}

}  // namespace preftune
