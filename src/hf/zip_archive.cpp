#include "hf/zip_archive.h"

#include "hf/file_cursor.h"

// The records are those of PKWARE's APPNOTE.TXT, sections 4.3 and 4.5.3.
namespace preftune::hf {
namespace {

constexpr std::string_view kLocalHeader = "PK\3\4";
constexpr std::string_view kDirectoryEntry = "PK\1\2";
constexpr std::string_view kEndRecord = "PK\5\6";
constexpr std::string_view kZip64EndRecord = "PK\6\6";
constexpr std::string_view kZip64Locator = "PK\6\7";
constexpr int64_t kMaxMembers = 1'000'000;

FileCursor cursor_at(const io::File& file, int64_t offset) { return {file, {offset, file.size()}}; }

void expect(FileCursor& in, std::string_view signature) {
  if (in.text(std::ssize(signature)) != signature) in.fail("its zip directory is damaged");
}

struct Directory {
  int64_t members;
  int64_t offset;
};

Directory find_directory(const io::File& file) {
  constexpr int64_t kEndRecordBytes = 22;
  constexpr int64_t kLongestEndRecord = kEndRecordBytes + UINT16_MAX;  // It closes with a comment.
  constexpr int64_t kLocatorBytes = 20;
  const int64_t tail_start = std::max<int64_t>(0, file.size() - kLongestEndRecord);
  const size_t found = cursor_at(file, tail_start).text(file.size() - tail_start).rfind(kEndRecord);
  if (found == std::string::npos) throw damaged_weights(file.path(), "is truncated: it has no zip directory");
  const int64_t end_record = tail_start + static_cast<int64_t>(found);
  FileCursor end(file, {end_record, end_record + kEndRecordBytes});

  FileCursor locator = cursor_at(file, end_record - kLocatorBytes);
  if (locator.text(4) == kZip64Locator) {
    locator.skip(4);  // The disk.
    FileCursor in = cursor_at(file, locator.number<int64_t>());
    expect(in, kZip64EndRecord);
    in.skip(28);  // Its own size, versions, disks, and the members on this disk.
    const int64_t members = in.number<int64_t>();
    in.skip(8);  // The directory's size.
    return {members, in.number<int64_t>()};
  }
  end.skip(10);  // The signature, disks, and the members on this disk.
  const int64_t members = end.number<uint16_t>();
  end.skip(4);  // The directory's size.
  return {members, end.number<uint32_t>()};
}

// The zip64 extra field holds, in order, those of `fields` that do not fit 32 bits.
void widen(FileCursor extra, std::initializer_list<int64_t*> fields) {
  constexpr int64_t kZip64Field = 1;
  while (extra.left() >= 4) {
    const int64_t kind = extra.number<uint16_t>();
    FileCursor in(extra.file(), extra.skip(extra.number<uint16_t>()));
    for (int64_t* field : fields) {
      if (kind == kZip64Field && *field == UINT32_MAX) *field = in.number<int64_t>();
    }
  }
}

// The local header has an extra field of its own, with which PyTorch aligns the data.
Range bytes_after_header(const io::File& file, int64_t header, int64_t size) {
  FileCursor in = cursor_at(file, header);
  expect(in, kLocalHeader);
  in.skip(22);  // What the directory repeats.
  const int64_t name_bytes = in.number<uint16_t>();
  in.skip(name_bytes + in.number<uint16_t>());
  return in.skip(size);
}

std::pair<std::string, Range> read_entry(FileCursor& in) {
  expect(in, kDirectoryEntry);
  in.skip(6);  // Versions and flags.
  const int64_t method = in.number<uint16_t>();
  in.skip(8);  // The time, the date and the CRC.
  int64_t packed_size = in.number<uint32_t>();
  int64_t size = in.number<uint32_t>();
  const int64_t name_bytes = in.number<uint16_t>();
  const int64_t extra_bytes = in.number<uint16_t>();
  const int64_t comment_bytes = in.number<uint16_t>();
  in.skip(8);  // The disk and the attributes.
  int64_t header = in.number<uint32_t>();
  const std::string name = in.text(name_bytes);
  widen({in.file(), in.skip(extra_bytes)}, {&size, &packed_size, &header});
  in.skip(comment_bytes);
  if (method != 0 || packed_size != size) {
    throw InputError("{}: its member {} is compressed. Use the file as torch.save wrote it.", in.file().path().string(),
                     name);
  }
  return {name, bytes_after_header(in.file(), header, size)};
}

}  // namespace

bool is_zip_archive(const io::File& file) { return cursor_at(file, 0).text(std::ssize(kLocalHeader)) == kLocalHeader; }

std::map<std::string, Range> list_zip_members(const io::File& file) {
  const Directory directory = find_directory(file);
  FileCursor in = cursor_at(file, directory.offset);
  if (directory.members > kMaxMembers) in.fail(fmt::format("its zip directory lists over {} members", kMaxMembers));
  std::map<std::string, Range> members;
  for (int64_t member = 0; member < directory.members; ++member) members.insert(read_entry(in));
  return members;
}

}  // namespace preftune::hf
