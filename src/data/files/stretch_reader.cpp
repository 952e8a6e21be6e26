#include "data/files/stretch_reader.h"

#include "data/files/file_formats.h"

namespace preftune::data {
namespace {

double bytes_of(const std::filesystem::path& file) { return static_cast<double>(std::filesystem::file_size(file)); }

}  // namespace

StretchReader::StretchReader(const std::vector<std::filesystem::path>& files,
                             const std::vector<RecordStretch>& stretches)
    : files_(files), stretches_(stretches) {
  for (const RecordStretch& stretch : stretches) {
    bytes_before_.push_back(bytes_before_.back());
    for (const int32_t file : stretch.files) bytes_before_.back() += bytes_of(files[file]);
  }
}

void StretchReader::open_file() {
  const RecordStretch& stretch = stretches_[stretch_];
  if (file_ == 0) identities_before_ = stretch.repeats ? first_identities_[*stretch.repeats] : identities_used_;
  first_identities_.resize(stretch_ + 1, identities_before_);
  reader_ = open_records(files_[stretch.files[file_]]);
  file_bytes_ = bytes_of(files_[stretch.files[file_]]);
  spans_.push_back({lines_before_, stretch.files[file_], reader_->has_lines()});
  line_ = identity_ = 0;
}

void StretchReader::close_file() {
  lines_before_ += reader_->json_lines().value_or(line_);
  identities_before_ += reader_->json_lines().value_or(identity_);
  identities_used_ = std::max(identities_used_, identities_before_);
  bytes_done_ += file_bytes_;
  reader_.reset();
  ++file_;
}

std::optional<Record> StretchReader::next() {
  while (stretch_ < stretches_.size()) {
    const RecordStretch& stretch = stretches_[stretch_];
    const bool wants_more = row_ < stretch.rows.end;
    if (reader_ == nullptr && wants_more && file_ < stretch.files.size()) open_file();
    if (reader_ == nullptr) {
      ++stretch_;
      file_ = row_ = 0;
      bytes_done_ = 0;
    } else if (std::optional<FileRecord> record = wants_more ? reader_->next() : std::nullopt) {
      line_ = record->number;
      identity_ = reader_->json_lines().value_or(identity_ + 1);
      if (row_++ < stretch.rows.begin) continue;
      return Record{lines_before_ + line_, stretch.source, std::move(record->json), std::move(record->problem)};
    } else {
      close_file();
    }
  }
  return std::nullopt;
}

double StretchReader::progress() const {
  if (stretch_ == stretches_.size() || bytes_before_.back() == 0) return 1;
  const double by_bytes = bytes_done_ + (reader_ == nullptr ? 0 : reader_->progress() * file_bytes_);
  const double by_rows = (bytes_before_[stretch_ + 1] - bytes_before_[stretch_]) * static_cast<double>(row_) /
                         static_cast<double>(std::max<int64_t>(stretches_[stretch_].rows.end, 1));
  return std::min(1.0, (bytes_before_[stretch_] + std::max(by_bytes, by_rows)) / bytes_before_.back());
}

}  // namespace preftune::data
