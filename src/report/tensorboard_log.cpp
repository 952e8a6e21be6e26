// A file is a row of TFRecords, each of which holds an Event message of Protocol Buffers. The few fields that scalars
// need are written by hand, which spares the build that library.
#include "report/tensorboard_log.h"

#include <bit>
#include <chrono>
#include <cstring>
#include <set>

#include "base/error.h"
#include "base/files.h"
#include "report/metrics_log.h"

namespace preftune::report {
namespace {

static_assert(std::endian::native == std::endian::little);

// Each is a field's number times 8, plus its wire type.
enum EventKey : char {
  kWallTime = 1 * 8 + 1,
  kEventStep = 2 * 8,
  kFileVersion = 3 * 8 + 2,
  kEventSummary = 5 * 8 + 2,
  kSummaryValue = 1 * 8 + 2,
  kValueTag = 1 * 8 + 2,
  kSimpleValue = 2 * 8 + 5,
};

constexpr size_t kRecordHead = 12;  // The length and its checksum.
constexpr size_t kRecordTail = 4;

template <class Number>
std::string fixed_bytes(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

std::string varint(uint64_t number) {
  std::string bytes;
  for (; number >= 0x80; number >>= 7) bytes += static_cast<char>(number | 0x80);
  return bytes + static_cast<char>(number);
}

std::string delimited(char key, const std::string& bytes) { return key + varint(bytes.size()) + bytes; }

// CRC-32C, rotated and offset as the format asks.
uint32_t masked_checksum(std::string_view bytes) {
  uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) * 0x82F63B78U);
  }
  return std::rotr(~crc, 15) + 0xA282EAD8U;
}

std::string framed(std::string_view event) {
  const std::string length = fixed_bytes(uint64_t{event.size()});
  return length + fixed_bytes(masked_checksum(length)) + std::string(event) + fixed_bytes(masked_checksum(event));
}

double seconds_since_1970() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

std::string event_record(int64_t step, const std::string& content) {
  return framed(char{kWallTime} + fixed_bytes(seconds_since_1970()) + char{kEventStep} + varint(step) + content);
}

// Of an event from event_record().
int64_t step_of_event(std::string_view event) {
  uint64_t step = 0;
  for (size_t at = 2 + sizeof(double), shift = 0; at < event.size() && shift < 64; ++at, shift += 7) {
    step |= uint64_t{static_cast<uint8_t>(event[at]) & 0x7FU} << shift;
    if ((event[at] & 0x80) == 0) break;
  }
  return static_cast<int64_t>(step);
}

// The records before the first that lies beyond the resumed step, or that a killed job has left unfinished.
std::string_view records_until(std::string_view file, int64_t step, bool unevaluated) {
  size_t end = 0;
  for (uint64_t length = 0; file.size() - end >= kRecordHead + kRecordTail; end += kRecordHead + length + kRecordTail) {
    std::memcpy(&length, &file[end], sizeof length);
    const std::string_view event = file.substr(end + kRecordHead, length);
    if (!file.substr(end).starts_with(framed(event))) break;
    const bool is_of_training = event.find("train/grad_norm") != std::string_view::npos;
    if (step_of_event(event) > step || (step_of_event(event) == step && unevaluated && !is_of_training)) break;
  }
  return file.substr(0, end);
}

}  // namespace

// A TensorBoard that is open never reads a file twice, so the one that replaces it has a later name. Runs may share a
// folder, and the end of the name tells theirs apart.
TensorBoardLog::TensorBoardLog(const std::filesystem::path& folder, const std::filesystem::path& output_dir,
                               int64_t step, bool unevaluated) {
  std::filesystem::create_directories(folder);
  const std::string ending =
      fmt::format(".preftune-{:08x}", masked_checksum((std::filesystem::relative(output_dir, folder) / "").string()));
  std::set<std::filesystem::path> earlier;
  for (const std::filesystem::directory_entry& entry : std::filesystem::directory_iterator(folder)) {
    if (entry.path().string().ends_with(ending)) earlier.insert(entry.path());
  }
  std::string records;
  if (step > 0 && !earlier.empty()) records = records_until(read_file(*earlier.rbegin()), step, unevaluated);
  if (records.empty()) records = event_record(0, delimited(kFileVersion, "brain.Event:2"));
  file_ = folder / fmt::format("events.out.tfevents.{:.6f}{}", seconds_since_1970(), ending);
  append_to_file(file_, records);
  if (!earlier.empty()) sync_to_disk(file_);
  for (const std::filesystem::path& file : earlier) std::filesystem::remove(file);
}

void TensorBoardLog::append(int64_t step, const objectives::Metrics& metrics) const {
  constexpr std::string_view kHeldOut = "eval_";
  std::string summary;
  for (const auto& [name, value] : metrics) {
    const std::string tag = name.starts_with(kHeldOut) ? "eval/" + name.substr(kHeldOut.size()) : "train/" + name;
    summary += delimited(kSummaryValue,
                         delimited(kValueTag, tag) + char{kSimpleValue} + fixed_bytes(static_cast<float>(value)));
  }
  append_to_file(file_, event_record(step, delimited(kEventSummary, summary)));
}

}  // namespace preftune::report
