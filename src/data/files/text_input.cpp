#include "data/files/text_input.h"

#include <algorithm>

#include "base/ascii.h"
#include "base/error.h"
#include "base/log.h"
#include "data/files/record_reader.h"
#include "text/unicode.h"

namespace preftune {

using namespace std::string_view_literals;

TextInput::TextInput(const std::filesystem::path& path) : bytes_(path) {
  bytes_.append_to(text_);
  if (text_.starts_with("\xFF\xFE\0\0"sv) || text_.starts_with("\0\0\xFE\xFF"sv)) {
    throw InputError("{}: the file is UTF-32. Save it as UTF-8.", path.string());
  }
  if (text_.starts_with("\xFF\xFE") || text_.starts_with("\xFE\xFF")) {
    encoding_ = text_[0] == '\xFF' ? Encoding::kUtf16Little : Encoding::kUtf16Big;
    undecoded_.swap(text_);
    decode_utf16();
  }
  while (window().starts_with(kByteOrderMark)) drop(kByteOrderMark.size());
  if (text_.find('\n') == std::string::npos && text_.find('\r') != std::string::npos) line_end_ = '\r';
}

// Half of a pair of surrogates becomes a byte that UTF-8 forbids, so that its record is reported as bad.
void TextInput::decode_utf16() {
  const int high = encoding_ == Encoding::kUtf16Little ? 1 : 0;
  const auto unit = [&](size_t at) -> char32_t {
    return static_cast<uint8_t>(undecoded_[at + high]) << 8 | static_cast<uint8_t>(undecoded_[at + 1 - high]);
  };
  size_t at = 0;
  for (; at + 2 <= undecoded_.size(); at += 2) {
    char32_t character = unit(at);
    if ((character & 0xFC00) == 0xD800) {
      if (at + 4 > undecoded_.size()) break;
      if ((unit(at + 2) & 0xFC00) == 0xDC00) {
        at += 2;
        character = 0x10000 + ((character - 0xD800) << 10) + (unit(at) - 0xDC00);
      }
    }
    character >= 0xD800 && character < 0xE000 ? text_.push_back('\xFF') : append_character(text_, character);
  }
  undecoded_.erase(0, at);
}

void TextInput::check_record_size(size_t bytes) const {
  if (bytes > kLargestRecordBytes) {
    refuse(fmt::format("the record is larger than the limit of {}. Look for an open quote or a missing line break",
                       format_bytes(kLargestRecordBytes)));
  }
}

bool TextInput::extend() {
  check_record_size(window().size());
  text_.erase(0, start_);
  start_ = 0;
  if (encoding_ == Encoding::kUtf8) return bytes_.append_to(text_);
  const bool more = bytes_.append_to(undecoded_);
  if (!more && !undecoded_.empty()) refuse("the file ends inside a UTF-16 character. Copy it again");
  decode_utf16();
  return more;
}

void TextInput::drop(size_t bytes) {
  const std::string_view dropped = window().substr(0, bytes);
  for (size_t at = dropped.find(line_end_); at != dropped.npos; at = dropped.find(line_end_, at + 1)) ++line_;
  start_ += dropped.size();
  offset_ += std::ssize(dropped);
}

void TextInput::drop_to(int64_t offset) {
  do {
    drop(offset - offset_);
  } while (offset_ < offset && extend());
}

std::optional<size_t> TextInput::find(char byte, size_t from) {
  do {
    if (const size_t at = window().find(byte, from); at != std::string_view::npos) return at;
    from = std::max(from, window().size());
  } while (extend());
  return std::nullopt;
}

void TextInput::refuse(std::string_view complaint) const {
  throw InputError("{}, line {}: {}.", path().string(), line_, complaint);
}

}  // namespace preftune
