#include "data/files/text_input.h"

#include <algorithm>
#include <cerrno>
#include <tuple>

#include "base/ascii.h"
#include "base/error.h"
#include "base/log.h"
#include "data/files/record_reader.h"
#include "text/unicode.h"

namespace preftune::data {

using namespace std::string_view_literals;

TextInput::TextInput(const std::filesystem::path& path) : bytes_(path) {
  bytes_.append_to(text_);
  if (text_.starts_with("\xFF\xFE\0\0"sv) || text_.starts_with("\0\0\xFE\xFF"sv)) {
    throw InputError("{}: the file is UTF-32. Save it as UTF-8.", path.string());
  }
  if (text_.starts_with("\xFF\xFE") || text_.starts_with("\xFE\xFF")) {
    utf16_.reset(iconv_open("UTF-8", "UTF-16"));
    if (reinterpret_cast<intptr_t>(utf16_.get()) == -1) {
      std::ignore = utf16_.release();
      throw InputError("{}: the file is UTF-16, which this system's iconv lacks. Save it as UTF-8.", path.string());
    }
    undecoded_.swap(text_);
    decode();
  }
  while (window().starts_with(kByteOrderMark)) drop(kByteOrderMark.size());
  if (text_.find('\n') == std::string::npos && text_.find('\r') != std::string::npos) line_end_ = '\r';
}

void TextInput::decode() {
  const size_t old_size = text_.size();
  size_t left = undecoded_.size();
  size_t room = 2 * left;
  text_.resize(old_size + room);
  char* from = undecoded_.data();
  char* to = text_.data() + old_size;
  const bool is_damaged = iconv(utf16_.get(), &from, &left, &to, &room) == static_cast<size_t>(-1) && errno == EILSEQ;
  text_.resize(text_.size() - room);
  undecoded_.erase(0, undecoded_.size() - left);
  if (!is_damaged) return;
  drop(window().size());
  refuse("the text is not valid UTF-16. Save the file again, as UTF-8");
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
  if (!utf16_) return bytes_.append_to(text_);
  const bool more = bytes_.append_to(undecoded_);
  if (!more && !undecoded_.empty()) refuse("the file ends inside a UTF-16 character. Copy it again");
  decode();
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

}  // namespace preftune::data
