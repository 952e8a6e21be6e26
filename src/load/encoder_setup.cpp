#include "load/encoder_setup.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "base/paths.h"
#include "base/temporary_folder.h"
#include "data/named_templates.h"
#include "hf/imposed_pipeline.h"
#include "hf/model_json.h"
#include "load/folder_files.h"
#include "text/tokenizer_config.h"

namespace preftune::load {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kHowToGrow = "train all weights, or put all embeddings and the head in lora_modules_to_save";

bool can_grow(const ModelSource& source) {
  const spec::ModelSpec& config = source.config;
  return source.trains_embeddings() &&
         (!config.has_token_head || source.tuning.role_of(config.names.head) == params::Role::kTrained);
}

text::Tokenizer tokenizer_in(const hf::ModelFiles& files) {
  const TemporaryFolder written;
  hf::write_model_files(written.path(), files);
  return text::Tokenizer(written.path());
}

class EncoderSetup {
 public:
  EncoderSetup(const fs::path& folder, const ModelSettings& settings, ModelSource& source)
      : folder_(folder),
        source_(source),
        roles_(settings.special_tokens),
        variables_(settings.template_variables),
        choice_(data::choose_template(settings.chat_template)),
        tokenizer_(open_tokenizer(settings)) {
    if (choice_.is_fallback && text::read_chat_template(folder_)) choice_ = {.is_fallback = true};
  }

  void finish() && {
    for (auto role = roles_.begin(); role != roles_.end();) {
      role = make_room_for_role(role->first, role->second) ? std::next(role) : roles_.erase(role);
    }
    make_room_for_markers();
    change_tokenizer();
    std::optional<text::ChatTemplate> chat_template = open_template();
    if (chat_template) {
      if (!variables_.empty()) chat_template->set_usual_variables(nlohmann::ordered_json::parse(variables_));
      if (is_own_template()) {
        keep_chat_template(source_.files, *chat_template);
      } else {
        adopt_chat_template(source_.files, *chat_template, tokenizer_);
        if (choice_.markers.empty()) check_end_of_turn(*chat_template);
      }
      end_with_turn(source_.files, *chat_template, tokenizer_);
    }

    hf::pin_tokenizer_pipeline(source_.files, tokenizer_);

    const int64_t known = source_.config.vocabulary;
    const int64_t vocabulary = can_grow(source_) ? std::max<int64_t>(known, tokenizer_.size()) : known;
    const data::Tokens ends = hf::end_tokens(source_.files, tokenizer_);
    source_.encoder_identity = fmt::format("{} {} {}\n", vocabulary, tokenizer_.special_tokens(), ends) +
                               source_.files.at(hf::kTokenizerFile) +
                               hf::json_of(source_.files, hf::kTokenizerConfigFile).dump() +
                               (chat_template ? chat_template->all_sources() : "");
    source_.encoder = std::make_unique<data::RowEncoder>(std::move(tokenizer_), std::move(chat_template), vocabulary,
                                                         ends.empty() ? std::nullopt : std::optional(ends.front()));
  }

 private:
  text::Tokenizer open_tokenizer(const ModelSettings& settings) {
    if (folder_ != source_.folder) hf::adopt_tokenizer(source_.files, folder_);
    if (!settings.random_init || !settings.tokenizer_name_or_path.empty() ||
        source_.files.contains(hf::kTokenizerFile)) {
      text::Tokenizer as_stored(folder_);
      if (!hf::adopt_imposed_pipeline(source_.files)) return as_stored;
      log_info("The tokenizer cuts words by the rule that transformers imposes on a {} model.", source_.config.family);
      return tokenizer_in(source_.files);
    }
    log_warning("{} has no tokenizer, so each byte is a token. tokenizer_name_or_path names another.", source_.name);
    adopt_byte_tokenizer(source_.files);
    has_own_files_ = false;
    return tokenizer_in(source_.files);
  }

  // Whether `text` is, or will be, one token that the model has an embedding for.
  bool make_room_for(const std::string& text) {
    const std::optional<int32_t> id = tokenizer_.id_of(text);
    if (!can_grow(source_) && !(id && *id < source_.config.vocabulary)) return false;
    const bool is_whole = id && std::ranges::count(tokenizer_.encode("a" + text + "a", false), *id) > 0;
    if (!is_whole && std::ranges::count(added_, text) == 0) added_.push_back(text);
    if (id) largest_ = std::max(largest_, *id);
    return true;
  }

  bool make_room_for_role(const std::string& role, const std::string& text) {
    if (!role.ends_with("_token") || text.empty()) {
      throw InputError("special_tokens: \"{}: {}\" must give a role, such as eos_token, and a token.", role, text);
    }
    if (make_room_for(text)) return true;
    const std::string fault = fmt::format("the {} {} is not a token of {}", role, text, source_.name);
    if (role != "pad_token") throw InputError("special_tokens: {}. To add it, {}.", fault, kHowToGrow);
    log_warning("{}, whose embedding is frozen, so the tokenizer keeps its own. No row is ever padded.", fault);
    return false;
  }

  void make_room_for_markers() {
    std::vector<std::string> lacking;
    for (const std::string& marker : choice_.markers) {
      if (!make_room_for(marker)) lacking.push_back(marker);
    }
    if (lacking.empty()) return;
    const bool lacks_end = lacking.front() == choice_.end_of_turn;
    if (lacks_end) choice_.source = choice_.source_with_end;
    log_warning("{} has no tokens for {}, and its embedding is frozen, so they stay plain text{}. To add them, {}.",
                source_.name, fmt::join(lacking, " "), lacks_end ? ", and its EOS token follows each completion" : "",
                kHowToGrow);
  }

  void check_end_of_turn(const text::ChatTemplate& chat_template) const {
    const std::string marker = hf::missing_end_of_turn(chat_template, tokenizer_);
    if (marker.empty()) return;
    log_warning(
        "the chat template ends a turn with {0}, which is not a token of {1}. It stays plain text, and only a row's "
        "last turn gets the EOS token. To add it, set special_tokens: {{eos_token: \"{0}\"}}.",
        marker, source_.name);
  }

  void change_tokenizer() {
    const auto& own = tokenizer_.special_tokens();
    const bool same_roles = std::ranges::includes(own, roles_);
    if (!added_.empty()) {
      source_.gained_tokens = hf::add_special_tokens(source_.files, tokenizer_, added_) - tokenizer_.size();
      if (source_.gained_tokens > 0) largest_ = tokenizer_.size() + source_.gained_tokens - 1;
      log_info("tokens     {} added to the tokenizer as special tokens", fmt::join(added_, " "));
    }
    if (!same_roles) {
      for (const auto& [role, text] : roles_) hf::assign_role(source_.files, role.c_str(), text);
    }
    if (!added_.empty() || !same_roles) tokenizer_ = tokenizer_in(source_.files);
    for (const auto& [role, text] : roles_) name_in_generation(source_.files, role, tokenizer_);
    if (largest_ < source_.config.vocabulary || !can_grow(source_)) return;
    log_info("           the vocabulary grows from {} to {}", source_.config.vocabulary, tokenizer_.size());
    source_.resize_vocabulary(tokenizer_.size());
  }

  bool is_own_template() const { return choice_.is_fallback && choice_.source.empty(); }

  std::optional<text::ChatTemplate> open_template() const {
    if (!is_own_template()) return text::ChatTemplate(choice_.source, choice_.origin, tokenizer_);
    if (!has_own_files_) return text::ChatTemplate(source_.files.at(hf::kTemplateFile), hf::kTemplateFile, tokenizer_);
    return text::ChatTemplate::from_folder(folder_, tokenizer_);
  }

  const fs::path& folder_;
  ModelSource& source_;
  std::map<std::string, std::string> roles_;
  std::string variables_;
  data::TemplateChoice choice_;
  bool has_own_files_ = true;
  text::Tokenizer tokenizer_;
  std::vector<std::string> added_;
  int32_t largest_ = 0;  // Of the tokens that were asked for.
};

}  // namespace

void set_up_encoder(const fs::path& folder, const ModelSettings& settings, ModelSource& source) {
  EncoderSetup(folder, settings, source).finish();
}

text::Tokenizer tokenizer_as_trained(const fs::path& folder) {
  if (is_here(folder / hf::kConfigFile) && is_here(folder / hf::kTokenizerFile)) {
    hf::ModelFiles files = hf::read_model_files(folder);
    if (hf::adopt_imposed_pipeline(files)) return tokenizer_in(files);
  }
  return text::Tokenizer(folder);
}

}  // namespace preftune::load
