#include "hf/stored_tensor.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "hf/fp8.h"
#include "hf/fused_experts.h"
#include "hf/mxfp4.h"
#include "tensor/boxes.h"

namespace preftune::hf {
namespace {

static_assert(std::endian::native == std::endian::little, "values are copied as they lie");

// Of a matrix, in elements.
struct Strides {
  int64_t row;
  int64_t col;
};

// In these two, `start` is the place in the file of the first of `values`, which is dense.
void read_rows(const io::File& file, int64_t start, int64_t row_stride, const Tensor& values) {
  const int64_t width = size_of(values.dtype);
  const int64_t rows_per_read = row_stride == values.cols ? values.rows : 1;
  for (int64_t row = 0; row < values.rows; row += rows_per_read) {
    file.read(start + row * row_stride * width, values.address(row), rows_per_read * values.cols * width);
  }
}

// Reads lines along the axis whose elements lie closer together: for a transposed matrix, its columns.
void gather(const io::File& file, int64_t start, Strides strides, const Tensor& values) {
  const int64_t width = size_of(values.dtype);
  const bool by_columns = values.rows > 1 && strides.row < strides.col;
  const auto [along, across] = by_columns ? std::pair(strides.row, strides.col) : std::pair(strides.col, strides.row);
  const int64_t length = by_columns ? values.rows : values.cols;
  std::vector<std::byte> held(((length - 1) * along + 1) * width);
  for (int64_t line = 0; line < values.size() / length; ++line) {
    file.read(start + line * across * width, held.data(), std::ssize(held));
    for (int64_t i = 0; i < length; ++i) {
      std::memcpy(by_columns ? values.address(i, line) : values.address(line, i), &held[i * along * width], width);
    }
  }
}

}  // namespace

void StoredTensor::read(const TensorInfo& tensor, const Box& box, const Tensor& to) const {
  if (!dtype)
    throw InputError("{}: {} has the type {}. {}", file->path().string(), tensor.name, type, kSupportedWeights);
  check_read(*file, shape, tensor, box, to);
  if (shape.size() > 2 && !strides.empty())
    throw InputError("{}: {} is a view into another tensor. Save the model as safetensors.", file->path().string(),
                     tensor.name);
  const Strides steps = strides.empty() ? Strides{tensor.cols(), 1} : Strides{strides.front(), strides.back()};
  read_converted(box, *dtype, to, [&](const Box& part, const Tensor& values) {
    if (fused_part) return fused_part->read(part, values);
    if (mxfp4_scales) return read_mxfp4(*this, part, values);
    if (fp8_scales) return read_fp8(*this, part, values);
    const int64_t start = bytes.begin + (part.rows.begin * steps.row + part.cols.begin * steps.col) * size_of(*dtype);
    if (steps.col == 1) return read_rows(*file, start, steps.row, values);
    gather(*file, start, steps, values);
  });
}

std::vector<uint8_t> StoredTensor::read_bytes(Range part) const {
  require(strides.empty() && part.begin >= 0 && part.end <= bytes.size(), "the bytes lie inside a dense tensor");
  std::vector<uint8_t> values(part.size());
  file->read(bytes.begin + part.begin, values.data(), part.size());
  return values;
}

void check_read(const io::File& file, const std::vector<int64_t>& stored, const TensorInfo& tensor, const Box& box,
                const Tensor& to) {
  if (stored != tensor.shape) {
    throw InputError("{}: {} has the shape {}, where {} is needed. Use the config.json that came with these weights.",
                     file.path().string(), tensor.name, format_shape(stored), format_shape(tensor.shape));
  }
  require_box(tensor, box, to);
}

InputError damaged_weights(const std::filesystem::path& path, const std::string& fault) {
  return InputError("{}: {}. Download or copy the file again.", path.string(), fault);
}

void refuse_lfs_pointer(const io::File& file) {
  constexpr std::string_view kLfsPointer = "version https://git-lfs";
  std::string text(std::min(file.size(), std::ssize(kLfsPointer)), '\0');
  file.read(0, text.data(), std::ssize(text));
  if (text != kLfsPointer) return;
  throw InputError("{}: is a git-lfs pointer, not the weights. Run `git lfs pull` in its folder.",
                   file.path().string());
}

}  // namespace preftune::hf
