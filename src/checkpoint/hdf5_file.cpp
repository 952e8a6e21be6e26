#include "checkpoint/hdf5_file.h"

#include <hdf5.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <mutex>
#include <type_traits>
#include <utility>

namespace preftune::checkpoint {
namespace {

static_assert(std::is_same_v<hid_t, int64_t>);
static_assert(std::endian::native == std::endian::little, "values are stored as they lie in memory");

// A chunk is the unit of checksums and so of reading. This size stays in a core's cache while HDF5 copies and sums it.
constexpr int64_t kChunkBytes = 512 << 10;

using Extent = std::array<hsize_t, 2>;

Extent extent(int64_t rows, int64_t cols) { return {static_cast<hsize_t>(rows), static_cast<hsize_t>(cols)}; }

// Held around every use of the library, which is thread-safe only in some builds.
[[nodiscard]] std::unique_lock<std::mutex> enter_library() {
  static std::mutex mutex;
  std::unique_lock lock(mutex);
  // After a failed close, HDF5 1.10's exit handler crashes. The call fails, harmlessly, when it is not the first.
  H5dont_atexit();
  // Stops this thread from printing error stacks. If the library cannot start, the next call reports that.
  H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
  return lock;
}

// The innermost description on the error stack, or just the system's words where it quotes an errno.
std::string last_cause() {
  std::string cause = "HDF5 gives no reason";
  const auto keep = [](unsigned depth, const H5E_error2_t* error, void* to) -> herr_t {
    if (depth == 0 && error->desc != nullptr) *static_cast<std::string*>(to) = error->desc;
    return 0;
  };
  if (H5Ewalk2(H5E_DEFAULT, H5E_WALK_UPWARD, keep, &cause) < 0) return cause;
  constexpr std::string_view kErrno = "errno = ";
  const size_t at = cause.find(kErrno);
  if (at == cause.npos) return cause;
  return std::generic_category().message(static_cast<int>(std::strtol(&cause[at + kErrno.size()], nullptr, 10)));
}

template <class Status>
Status check(Status status) {
  if (status < 0) throw Hdf5Error("{}", last_cause());
  return status;
}

class Handle {
 public:
  using Closer = herr_t (*)(hid_t);

  Handle(hid_t id, Closer closer) : id_(check(id)), closer_(closer) {}
  Handle(Handle&& other) noexcept : id_(std::exchange(other.id_, H5I_INVALID_HID)), closer_(other.closer_) {}
  Handle& operator=(Handle&&) = delete;
  ~Handle() {
    if (id_ >= 0) closer_(id_);
  }

  operator hid_t() const { return id_; }

  // For objects that write when they are closed.
  void close() { check(closer_(std::exchange(id_, H5I_INVALID_HID))); }

 private:
  hid_t id_;
  Closer closer_;
};

Handle properties(hid_t kind) { return {H5Pcreate(kind), H5Pclose}; }
Handle space_of(const Extent& size) { return {H5Screate_simple(2, size.data(), nullptr), H5Sclose}; }

Handle type_of(DType dtype) {
  if (dtype == DType::kInt32) return {H5Tcopy(H5T_STD_I32LE), H5Tclose};
  if (dtype == DType::kBf16) return {H5Tcopy(H5T_STD_U16LE), H5Tclose};
  Handle type(H5Tcopy(H5T_IEEE_F32LE), H5Tclose);
  if (dtype == DType::kFp16) {
    check(H5Tset_fields(type, /*spos=*/15, /*epos=*/10, /*esize=*/5, /*mpos=*/0, /*msize=*/10));
    check(H5Tset_size(type, 2));
    check(H5Tset_ebias(type, 15));
  }
  return type;
}

// Of fixed length, because HDF5 keeps strings of variable length in a heap that has no checksum.
Handle text_type(size_t length) {
  Handle type(H5Tcopy(H5T_C_S1), H5Tclose);
  check(H5Tset_size(type, length + 1));
  return type;
}

// The last chunk takes its full size on the disk, so the chunks are made nearly equal.
Extent chunk_of(const Tensor& values) {
  const auto even = [](int64_t count, int64_t most) { return ceil_div(count, ceil_div(count, most)); };
  const int64_t elements = kChunkBytes / size_of(values.dtype);
  const int64_t cols = even(values.cols, elements);
  return extent(even(values.rows, elements / cols), cols);
}

void select(hid_t space, const Box& box) {
  check(H5Sselect_hyperslab(space, H5S_SELECT_SET, extent(box.rows.begin, box.cols.begin).data(), nullptr,
                            extent(box.rows.size(), box.cols.size()).data(), nullptr));
}

}  // namespace

Hdf5File::Hdf5File(const std::filesystem::path& path, Mode mode) {
  const auto lock = enter_library();
  const Handle access = properties(H5P_FILE_ACCESS);
  // Locks fail on some parallel file systems, and a shard is never read while it is written.
  check(H5Pset_file_locking(access, false, true));
  check(H5Pset_fclose_degree(access, H5F_CLOSE_SEMI));
  if (mode == Mode::kRead) {
    id_ = check(H5Fopen(path.c_str(), H5F_ACC_RDONLY, access));
    return;
  }
  // The 1.10 format has checksums on all its metadata. With no chunk cache, a write that fails says so at once.
  check(H5Pset_libver_bounds(access, H5F_LIBVER_V110, H5F_LIBVER_V110));
  check(H5Pset_cache(access, 0, 0, 0, 0));
  id_ = check(H5Fcreate(path.c_str(), H5F_ACC_EXCL, H5P_DEFAULT, access));
}

Hdf5File::~Hdf5File() {
  if (id_ < 0) return;
  const auto lock = enter_library();
  H5Fclose(id_);
}

void Hdf5File::close() {
  const auto lock = enter_library();
  check(H5Fclose(std::exchange(id_, H5I_INVALID_HID)));
}

void Hdf5File::set_attribute(const std::string& object, const char* name, const std::string& text) {
  const auto lock = enter_library();
  const Handle type = text_type(text.size());
  const Handle space(H5Screate(H5S_SCALAR), H5Sclose);
  Handle attribute(H5Acreate_by_name(id_, object.c_str(), name, type, space, H5P_DEFAULT, H5P_DEFAULT, H5P_DEFAULT),
                   H5Aclose);
  check(H5Awrite(attribute, type, text.c_str()));
  attribute.close();
}

std::string Hdf5File::attribute(const std::string& object, const char* name) const {
  const auto lock = enter_library();
  const Handle attribute(H5Aopen_by_name(id_, object.c_str(), name, H5P_DEFAULT, H5P_DEFAULT), H5Aclose);
  if (check(H5Sget_simple_extent_npoints(Handle(H5Aget_space(attribute), H5Sclose))) != 1) {
    throw Hdf5Error("its attribute {} is not one string", name);
  }
  const size_t length = H5Aget_storage_size(attribute);
  if (length == 0) throw Hdf5Error("{}", last_cause());  // This call fails with zero, unlike the others.
  std::string text(length + 1, '\0');
  check(H5Aread(attribute, text_type(length), text.data()));
  return text.substr(0, text.find('\0'));
}

void Hdf5File::write(const std::string& dataset, const Tensor& values) {
  const auto lock = enter_library();
  const Handle link = properties(H5P_LINK_CREATE);
  check(H5Pset_create_intermediate_group(link, 1));
  const Handle layout = properties(H5P_DATASET_CREATE);
  check(H5Pset_chunk(layout, 2, chunk_of(values).data()));
  check(H5Pset_fletcher32(layout));
  const Handle type = type_of(values.dtype);
  const Handle space = space_of(extent(values.rows, values.cols));
  const Handle memory = space_of(extent(values.rows, std::max(values.stride, values.cols)));
  select(memory, {{0, values.rows}, {0, values.cols}});
  Handle data(H5Dcreate2(id_, dataset.c_str(), type, space, link, layout, H5P_DEFAULT), H5Dclose);
  check(H5Dwrite(data, type, memory, space, H5P_DEFAULT, values.data));
  data.close();
}

void Hdf5File::read(const std::string& dataset, const Box& box, const Tensor& to) const {
  const auto lock = enter_library();
  const Handle data(H5Dopen2(id_, dataset.c_str(), H5P_DEFAULT), H5Dclose);
  const Handle space(H5Dget_space(data), H5Sclose);
  if (check(H5Sget_simple_extent_ndims(space)) != 2) throw Hdf5Error("it is not a matrix");
  select(space, box);
  check(H5Dread(data, type_of(to.dtype), space_of(extent(to.rows, to.cols)), space, H5P_DEFAULT, to.data));
}

}  // namespace preftune::checkpoint
