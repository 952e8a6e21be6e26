#include "data/files/byte_stream.h"

#define ZLIB_CONST
#include <zlib.h>
#include <zstd.h>

#include <algorithm>
#include <span>

#include "base/error.h"

namespace preftune::data {

class Decompressor {
 public:
  Decompressor() = default;
  Decompressor(const Decompressor&) = delete;
  Decompressor& operator=(const Decompressor&) = delete;
  virtual ~Decompressor() = default;

  // Takes what it uses from the front of both. Returns the library's complaint, if it has one.
  virtual const char* step(std::string_view& input, std::span<char>& output) = 0;

  bool is_between_members() const { return between_members_; }

 protected:
  bool between_members_ = false;
};

namespace {

// Text shrinks about 4 to 20 times. What goes past both of these is a small file that would take very long to read.
constexpr int64_t kFreelyExpandedBytes = int64_t{256} << 20;
constexpr int64_t kLargestExpansion = 1000;

class Gzip : public Decompressor {
 public:
  Gzip() {
    constexpr int kGzipHeader = 16;
    if (inflateInit2(&stream_, MAX_WBITS + kGzipHeader) != Z_OK) throw std::bad_alloc();
  }
  ~Gzip() override { inflateEnd(&stream_); }

  const char* step(std::string_view& input, std::span<char>& output) override {
    if (between_members_) {
      input.remove_prefix(std::min(input.find_first_not_of('\0'), input.size()));  // Archivers pad with zeros.
      if (input.empty()) return nullptr;
      if (const int status = inflateReset(&stream_); status != Z_OK) return zError(status);
    }
    stream_.next_in = reinterpret_cast<const Bytef*>(input.data());
    stream_.avail_in = input.size();
    stream_.next_out = reinterpret_cast<Bytef*>(output.data());
    stream_.avail_out = output.size();
    const int status = inflate(&stream_, Z_NO_FLUSH);
    input.remove_prefix(input.size() - stream_.avail_in);
    output = output.last(stream_.avail_out);
    between_members_ = status == Z_STREAM_END;
    if (status == Z_OK || status == Z_STREAM_END || status == Z_BUF_ERROR) return nullptr;
    return stream_.msg != nullptr ? stream_.msg : zError(status);
  }

 private:
  z_stream stream_{};
};

class Zstd : public Decompressor {
 public:
  Zstd() : stream_(ZSTD_createDCtx(), ZSTD_freeDCtx) {
    if (stream_ == nullptr) throw std::bad_alloc();
  }

  const char* step(std::string_view& input, std::span<char>& output) override {
    ZSTD_inBuffer from{input.data(), input.size(), 0};
    ZSTD_outBuffer to{output.data(), output.size(), 0};
    const size_t status = ZSTD_decompressStream(stream_.get(), &to, &from);
    input.remove_prefix(from.pos);
    output = output.subspan(to.pos);
    between_members_ = status == 0;
    return ZSTD_isError(status) != 0 ? ZSTD_getErrorName(status) : nullptr;
  }

 private:
  std::unique_ptr<ZSTD_DCtx, size_t (*)(ZSTD_DCtx*)> stream_;
};

}  // namespace

ByteStream::ByteStream(const std::filesystem::path& path) : file_(path, io::File::Mode::kRead), size_(file_.size()) {
  std::string start(std::min<int64_t>(size_, 4), '\0');
  file_.read(0, start.data(), std::ssize(start));
  if (start.starts_with("\x1F\x8B")) decompressor_ = std::make_unique<Gzip>();
  // pzstd begins with a frame that is to be skipped.
  if (start == "\x28\xB5\x2F\xFD" || start == "\x50\x2A\x4D\x18") decompressor_ = std::make_unique<Zstd>();
}

ByteStream::~ByteStream() = default;

double ByteStream::progress() const { return size_ == 0 ? 1 : static_cast<double>(read_) / static_cast<double>(size_); }

bool ByteStream::append_to(std::string& bytes) {
  const size_t before = bytes.size();
  is_compressed() ? append_decompressed(bytes) : append_stored(bytes);
  given_ += static_cast<int64_t>(bytes.size() - before);
  if (given_ > kFreelyExpandedBytes && given_ / kLargestExpansion > read_ - std::ssize(unused_)) {
    throw InputError("{}: expands to more than {} times its size. If it is really data, decompress it first.",
                     path().string(), kLargestExpansion);
  }
  return bytes.size() > before;
}

void ByteStream::append_stored(std::string& bytes) {
  const int64_t count = std::min<int64_t>(kBlockBytes, size_ - read_);
  bytes.resize(bytes.size() + count);
  file_.read(read_, bytes.data() + bytes.size() - count, count);
  read_ += count;
}

void ByteStream::append_decompressed(std::string& bytes) {
  bytes.resize(bytes.size() + kBlockBytes);
  std::span<char> room = std::span(bytes).last(kBlockBytes);
  while (!room.empty()) {
    if (unused_.empty()) {
      compressed_.clear();
      append_stored(compressed_);
      unused_ = compressed_;
    }
    const bool starved = unused_.empty();
    if (starved && decompressor_->is_between_members()) break;
    const size_t room_before = room.size();
    if (const char* complaint = decompressor_->step(unused_, room)) {
      throw InputError("{}: cannot be decompressed ({}). Copy it again, or decompress it first.", path().string(),
                       complaint);
    }
    if (starved && room.size() == room_before && !decompressor_->is_between_members()) {
      throw InputError("{}: the compressed file is cut short. Copy or download it again.", path().string());
    }
  }
  bytes.resize(bytes.size() - room.size());
}

}  // namespace preftune::data
