#include "hf/family.h"

#include <cctype>

namespace preftune::hf {
namespace families {

#define PREFTUNE_FAMILY(name) Family name();
#include "family_list.inc"
#undef PREFTUNE_FAMILY

}  // namespace families

const std::map<std::string, Family, std::less<>>& model_families() {
  static const std::map<std::string, Family, std::less<>> all{
#define PREFTUNE_FAMILY(name) {#name, families::name()},
#include "family_list.inc"
#undef PREFTUNE_FAMILY
  };
  return all;
}

const Family* family_of(std::string_view model_type) {
  const auto found = model_families().find(model_type == kOpenAssistantType ? "gpt_neox" : model_type);
  return found == model_families().end() ? nullptr : &found->second;
}

Family family_or_llama(std::string_view model_type) {
  if (const Family* family = family_of(model_type)) return *family;
  std::string name(model_type);
  if (!name.empty()) name[0] = static_cast<char>(std::toupper(static_cast<unsigned char>(name[0])));
  return {name + "ForCausalLM", name + "ForSequenceClassification"};
}

}  // namespace preftune::hf
