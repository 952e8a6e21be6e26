#include "data/store/row_store.h"

#include "base/error.h"
#include "data/store/layout.h"

namespace preftune::data {
namespace {

constexpr int64_t kOffsetBytes = sizeof(int64_t);

}  // namespace

std::unique_ptr<RowStore> RowStore::open(const std::filesystem::path& path, const std::string& key) {
  try {
    std::unique_ptr<RowStore> store(new RowStore(path));
    return store->read_summary(key) ? std::move(store) : nullptr;
  } catch (const InputError&) {
    return nullptr;
  }
}

bool RowStore::read_summary(const std::string& key) {
  Footer footer;
  const int64_t end = bytes_ - static_cast<int64_t>(sizeof footer);
  from_bytes(bytes_of(end, bytes_), footer);
  // The key comes first, so that a damaged footer does not have the whole file read as the summary.
  const std::string heading = to_bytes(key);
  if (footer.summary > end || bytes_of(footer.summary, footer.summary + std::ssize(heading)) != heading) return false;
  const std::string block = bytes_of(footer.summary, end);
  const std::optional<std::string_view> bytes = unsealed(block);
  if (!bytes || !bytes->starts_with(heading)) return false;
  from_bytes(bytes->substr(heading.size()), summary_);
  offsets_ = footer.offsets;
  return footer.offsets == footer.summary - (size() + 1) * kOffsetBytes;
}

std::string RowStore::bytes_of(int64_t begin, int64_t end) const {
  if (begin < 0 || end < begin || end > bytes_) return {};
  std::string bytes(end - begin, '\0');
  try {
    file_.read(begin, bytes.data(), end - begin);
  } catch (const InputError&) {
    if (file_.size() >= end) throw;
    return {};
  }
  return bytes;
}

Example RowStore::row(int64_t index) const {
  require(index >= 0 && index < size(), "a row of the store is asked for");
  int64_t begin = 0;
  int64_t end = 0;
  from_bytes(bytes_of(offsets_ + index * kOffsetBytes, offsets_ + (index + 2) * kOffsetBytes), begin, end);
  const std::string block = bytes_of(begin, end);
  const std::optional<std::string_view> bytes = unsealed(block);
  if (!bytes) {
    std::error_code absent;
    std::filesystem::remove(file_.path(), absent);
    throw Error("{}: the cached tokens are damaged or cut short. Run the job again, which makes them anew.",
                file_.path().string());
  }
  Example row;
  from_bytes(*bytes, row);
  return row;
}

}  // namespace preftune::data
