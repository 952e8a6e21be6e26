#include "hf/fingerprint.h"

#include <fmt/ranges.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <future>
#include <sstream>

#include "base/environment.h"
#include "base/files.h"
#include "base/log.h"
#include "io/digest.h"
#include "tensor/boxes.h"

namespace preftune::hf {
namespace {

constexpr int64_t kValuesInHashedBand = 1 << 20;  // It is part of the hash's definition.
constexpr size_t kFingerprintLength = 64;
constexpr int kMostHashingThreads = 8;
constexpr int64_t kValuesWorthCaching = 1 << 22;
constexpr int64_t kValuesWorthMentioning = int64_t{1} << 30;

template <class T>
std::string sha256_of_values(const std::vector<T>& values) {
  return io::sha256({reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)});
}

// A band whose values all fit bf16 is hashed in bf16, and any other in fp32. So the stored type makes no difference,
// and the usual model is hashed as it lies.
std::string hash_band(TensorSource& source, const TensorInfo& tensor, const Box& band, bool is_bf16) {
  std::vector<uint16_t> narrow(band.size());
  if (is_bf16) {
    source.read(tensor, band, Tensor::dense(narrow.data(), DType::kBf16, band.rows.size(), band.cols.size()));
    return sha256_of_values(narrow);
  }
  std::vector<float> wide(band.size());
  source.read(tensor, band, Tensor::dense(wide.data(), DType::kFp32, band.rows.size(), band.cols.size()));
  uint32_t all_bits = 0;
  for (size_t i = 0; i < wide.size(); ++i) {
    const auto bits = std::bit_cast<uint32_t>(wide[i]);
    all_bits |= bits;
    narrow[i] = static_cast<uint16_t>(bits >> 16);
  }
  return (all_bits & 0xFFFF) == 0 ? sha256_of_values(narrow) : sha256_of_values(wide);
}

// One line of text.
std::string hash_tensor(TensorSource& source, const TensorInfo& tensor, bool is_bf16) {
  std::string hashes = fmt::format("{} {}", tensor.name, format_shape(tensor.shape));
  if (lies_in(tensor, {}) && tensor.cols() > 0) {
    const int64_t height = std::max<int64_t>(1, kValuesInHashedBand / tensor.cols());
    for (int64_t row = 0; row < tensor.rows(); row += height)
      hashes += hash_band(source, tensor, {{row, std::min(tensor.rows(), row + height)}, {0, tensor.cols()}}, is_bf16);
  }
  return io::sha256(hashes) + "\n";
}

std::string hash_of_lines(const std::vector<std::string>& parts) {
  std::vector<std::string> lines;
  for (const std::string& part : parts) {
    std::istringstream stream(part);
    for (std::string line; std::getline(stream, line);) lines.push_back(line);
  }
  std::ranges::sort(lines);
  return io::sha256(fmt::to_string(fmt::join(lines, "")));
}

int hashing_threads() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? std::clamp(CPU_COUNT(&cores), 1, kMostHashingThreads) : 1;
}

int64_t values_in(const TensorInfo& tensor) { return count_elements(tensor.shape).value_or(0); }

int64_t values_in(const std::vector<TensorInfo>& tensors) {
  int64_t values = 0;
  for (const TensorInfo& tensor : tensors) values += values_in(tensor);
  return values;
}

std::filesystem::path fingerprint_cache() {
  if (const auto cache = first_variable({"XDG_CACHE_HOME"})) return *cache + "/preftune/fingerprints";
  const auto home = first_variable({"HOME"});
  return home ? *home + "/.cache/preftune/fingerprints" : "";
}

}  // namespace

WeightsFingerprint::WeightsFingerprint(ModelWeights& weights, const std::string& tied_head)
    : weights_(weights), tensors_(weights.tensors()) {
  const std::vector<TensorInfo> passed = weights.pass_through();
  std::erase_if(tensors_, [&](const TensorInfo& tensor) {
    return (!is_parameter(tensor.name) && std::ranges::count(passed, tensor) == 0) || tensor.name == tied_head;
  });
  // The largest come first, so that the shares are even and no thread ends long after the others.
  std::ranges::stable_sort(tensors_, std::greater(), [](const TensorInfo& tensor) { return values_in(tensor); });
  const std::filesystem::path cache = fingerprint_cache();
  if (!cache.empty() && !weights.stamp().empty() && values_in(tensors_) >= kValuesWorthCaching)
    cache_file_ = cache / io::sha256(weights.stamp() + tied_head);
}

std::optional<std::string> WeightsFingerprint::cached() const {
  if (std::error_code absent; std::filesystem::file_size(cache_file_, absent) != kFingerprintLength)
    return std::nullopt;
  return read_file(cache_file_);
}

std::string WeightsFingerprint::hash_part(int part, int parts) const {
  if (values_in(tensors_) >= kValuesWorthMentioning)
    log_info("checking   reading {} weights for their fingerprint", format_count(values_in(tensors_)));
  std::atomic<int64_t> next = part;
  const auto work = [&] {
    std::string lines;
    for (int64_t i = next.fetch_add(parts); i < std::ssize(tensors_); i = next.fetch_add(parts))
      lines += hash_tensor(weights_, tensors_[i], weights_.dtype_of(tensors_[i].name) == DType::kBf16);
    return lines;
  };
  std::vector<std::future<std::string>> helpers;
  for (int thread = 1; thread < hashing_threads(); ++thread) helpers.push_back(std::async(std::launch::async, work));
  std::string lines = work();
  for (std::future<std::string>& helper : helpers) lines += helper.get();
  return lines;
}

std::string WeightsFingerprint::combine(const std::vector<std::string>& parts) const {
  std::string fingerprint = hash_of_lines(parts);
  if (cache_file_.empty()) return fingerprint;
  try {
    io::make_folder(cache_file_.parent_path());
    write_file(cache_file_, fingerprint);
  } catch (const Error&) {
    return fingerprint;  // The next job reads the weights again.
  }
  return fingerprint;
}

std::string WeightsFingerprint::compute() const {
  const std::optional<std::string> known = cached();
  return known ? *known : combine({hash_part(0, 1)});
}

std::string fingerprint_of_tensors(TensorSource& source, const std::vector<TensorInfo>& tensors) {
  std::string lines;
  for (const TensorInfo& tensor : tensors) lines += hash_tensor(source, tensor, /*is_bf16=*/false);
  return hash_of_lines({lines});
}

}  // namespace preftune::hf
