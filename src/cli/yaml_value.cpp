#include "cli/yaml_value.h"

#include <yaml-cpp/emitter.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include <algorithm>
#include <map>
#include <optional>
#include <sstream>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/secrets.h"
#include "cli/yaml_text.h"
#include "text/unicode.h"

namespace preftune::cli {
namespace {

using Kind = YamlValue::Kind;

// These count what aliases stand for too.
constexpr size_t kDeepest = 32;
constexpr int64_t kMostValues = 20'000;
constexpr int64_t kMostBytes = int64_t{8} << 20;

// YAML would keep these characters as part of the value.
void refuse_typography(const YamlValue& value) {
  for (const char* quote : {"“", "”", "„", "‘", "’"}) {
    if (value.text.starts_with(quote))
      throw InputError("{}: {} is a typographic quote. Use a straight one.", value.origin, quote);
  }
  if (value.text.ends_with("\u00A0"))
    throw InputError("{}: the value ends in a no-break space. Remove it, or put the value in quotes.", value.origin);
}

class TreeBuilder : public YAML::EventHandler {
 public:
  TreeBuilder(std::string name, bool has_lines) : name_(std::move(name)), has_lines_(has_lines) {}

  YamlValue build(const std::string& text) && {
    // With an end marker, yaml-cpp refuses a quote that is never closed. Without, the value takes in the rest.
    std::istringstream stream(text + (text.ends_with('\n') ? "...\n" : "\n...\n"));
    try {
      for (YAML::Parser parser(stream); parser.HandleNextDocument(*this);) anchors_.clear();
    } catch (const YAML::Exception& failure) {
      const bool unclosed = failure.msg == YAML::ErrorMsg::DOC_IN_SCALAR;
      throw InputError("{}: this is not valid YAML ({}).", place(unclosed ? last_line_ : failure.mark.line + 1),
                       unclosed ? "a quote here or below is never closed" : failure.msg);
    }
    return std::move(document_);
  }

  void OnDocumentStart(const YAML::Mark& mark) override {
    // yaml-cpp reads a stray comma as empty documents without end.
    if (std::exchange(document_start_, mark.pos) == mark.pos)
      throw InputError("{}: this is not valid YAML (a stray character).", place(mark.line + 1));
  }
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override { add(at(mark, Kind::kNull), anchor); }

  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    last_line_ = mark.line + 1;
    const auto target = anchors_.find(anchor);
    if (target == anchors_.end()) throw InputError("{}: an alias stands inside its own anchor.", place(last_line_));
    count(target->second, open_.size());
    add(target->second, YAML::NullAnchor);
  }

  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& text) override {
    YamlValue value = at(mark, Kind::kScalar);
    if (has_lines_ && text::find_invalid_utf8(text) != std::string::npos)
      throw InputError("{}: this is not UTF-8 text. Save the file as UTF-8.", value.origin);
    value.quoted = tag != "?";
    value.text = text;
    if (has_lines_ && !value.quoted) refuse_typography(value);
    add(std::move(value), anchor);
  }

  void OnSequenceStart(const YAML::Mark& mark, const std::string&, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value) override {
    open_.push_back({at(mark, Kind::kList), anchor});
  }
  void OnMapStart(const YAML::Mark& mark, const std::string&, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value) override {
    open_.push_back({at(mark, Kind::kMap), anchor});
  }
  void OnSequenceEnd() override { close(); }
  void OnMapEnd() override { close(); }

 private:
  struct Open {
    YamlValue value;
    YAML::anchor_t anchor = YAML::NullAnchor;
    std::optional<YamlValue> key;  // Whose value comes next.
    std::map<std::string, int> line_of;
    std::vector<YamlValue> merged;
  };

  std::string place(int line) const { return has_lines_ ? fmt::format("{}, line {}", name_, line) : name_; }

  YamlValue at(const YAML::Mark& mark, Kind kind) {
    last_line_ = mark.line + 1;
    YamlValue value{.kind = kind, .origin = place(last_line_), .line = last_line_};
    count(value, open_.size());
    return value;
  }

  void count(const YamlValue& value, size_t depth) {
    if (depth > kDeepest) throw InputError("{}: is nested more than {} deep. Flatten it.", place(last_line_), kDeepest);
    bytes_ += std::ssize(value.text) + std::ssize(value.key);
    if (++values_ > kMostValues || bytes_ > kMostBytes) {
      throw InputError("{}: with its aliases expanded, this is past the limit of {} values or {}. Shorten it.",
                       place(last_line_), format_count(kMostValues), format_bytes(kMostBytes));
    }
    for (const YamlValue& item : value.items) count(item, depth + 1);
  }

  // A map's own keys win over merged ones, and an earlier merge over a later.
  void close() {
    Open closed = std::move(open_.back());
    open_.pop_back();
    for (const YamlValue& other : closed.merged) {
      if (!other.is_map()) throw InputError("{}: << merges maps, and this is none.", other.origin);
      for (const YamlValue& entry : other.items) {
        if (closed.line_of.emplace(entry.key, entry.line).second) closed.value.items.push_back(entry);
      }
    }
    add(std::move(closed.value), closed.anchor);
  }

  void add(YamlValue value, YAML::anchor_t anchor) {
    value.anchored = false;
    if (anchor != YAML::NullAnchor) {
      anchors_[anchor] = value;
      value.anchored = true;
    }
    if (open_.empty()) {
      if (value.is_null()) return;
      if (!document_.is_null())
        throw InputError("{}: a second YAML document begins, so the file holds several recipes. Keep one.",
                         value.origin);
      document_ = std::move(value);
    } else if (Open& parent = open_.back(); parent.value.is_list()) {
      parent.value.items.push_back(std::move(value));
    } else if (!parent.key) {
      if (!value.is_scalar()) throw InputError("{}: a key must be a name. Put quotes round the value.", value.origin);
      parent.key = std::move(value);
    } else {
      add_entry(parent, *std::exchange(parent.key, std::nullopt), std::move(value));
    }
  }

  static void add_entry(Open& map, const YamlValue& key, YamlValue value) {
    if (key.text == "<<" && !key.quoted) {
      for (YamlValue& other : value.as_list()) map.merged.push_back(std::move(other));
      return;
    }
    // In braces, YAML takes "a:b" for a key that has no value.
    if (value.is_null() && !key.quoted && key.text.find_first_of(":=") != std::string::npos) {
      throw InputError("{}: {} is read as a key with no value. Write it as `key: value`, with a space.", key.origin,
                       without_secrets(key.text));
    }
    if (const auto [earlier, is_new] = map.line_of.emplace(key.text, key.line); !is_new)
      throw InputError("{}: {} is already set on line {}. Keep one of the two.", key.origin, key.text, earlier->second);
    value.key = key.text;
    value.origin = key.origin;
    value.line = key.line;
    map.value.items.push_back(std::move(value));
  }

  std::string name_;
  bool has_lines_;
  std::vector<Open> open_;
  std::map<YAML::anchor_t, YamlValue> anchors_;
  YamlValue document_;
  int document_start_ = -1;
  int last_line_ = 1;
  int64_t values_ = 0;
  int64_t bytes_ = 0;
};

void emit(YAML::Emitter& yaml, const YamlValue& value) {
  if (value.is_null()) {
    yaml << YAML::Null;
  } else if (value.is_scalar()) {
    yaml << YAML::DoubleQuoted << value.text;
  } else {
    yaml << YAML::Flow << (value.is_map() ? YAML::BeginMap : YAML::BeginSeq);
    for (const YamlValue& item : value.items) {
      if (value.is_map()) yaml << YAML::Key << item.key << YAML::Value;
      emit(yaml, item);
    }
    yaml << (value.is_map() ? YAML::EndMap : YAML::EndSeq);
  }
}

}  // namespace

const YamlValue& YamlValue::operator[](std::string_view name) const {
  static const YamlValue missing;
  const auto item = std::ranges::find(items, name, &YamlValue::key);
  return !is_map() || item == items.end() ? missing : *item;
}

void YamlValue::put(std::string name, YamlValue value) {
  erase(name);
  kind = Kind::kMap;
  value.key = std::move(name);
  items.push_back(std::move(value));
}

void YamlValue::erase(std::string_view name) {
  std::erase_if(items, [&](const YamlValue& item) { return item.key == name; });
}

std::vector<YamlValue> YamlValue::as_list() const {
  return is_list() || is_null() ? items : std::vector<YamlValue>{*this};
}

std::string YamlValue::flow_text() const {
  YAML::Emitter yaml;
  emit(yaml, *this);
  return yaml.c_str();
}

YamlValue read_yaml(const std::filesystem::path& file) {
  return TreeBuilder(file.string(), true).build(read_yaml_text(file));
}

YamlValue parse_yaml(const std::string& text, const std::string& origin) {
  return TreeBuilder(origin, false).build(text);
}

}  // namespace preftune::cli
