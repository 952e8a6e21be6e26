#include "data/files/arrow_records.h"

#include <dlfcn.h>

#include "base/error.h"

namespace preftune::data {
namespace {

namespace fs = std::filesystem;

const char* name_of(ArrowFormat format) { return format == ArrowFormat::kParquet ? "Parquet" : "Arrow"; }

// The module stays loaded, since Arrow keeps threads and state of its own.
decltype(&preftune_open_arrow) load_entry(const fs::path& path, ArrowFormat format) {
  const fs::path module = arrow_module();
  if (!fs::exists(module)) {
    throw InputError(
        "{}: the file is {}, and this build of preftune has no Arrow module ({}). Build it where Apache Arrow and "
        "Parquet are installed, or save the rows as JSON Lines.",
        path.string(), name_of(format), module.string());
  }
  void* handle = dlopen(module.c_str(), RTLD_LAZY | RTLD_LOCAL);
  void* entry = handle == nullptr ? nullptr : dlsym(handle, "preftune_open_arrow");
  if (entry == nullptr) {
    throw Error("{}: needs the Arrow module, which cannot be loaded ({}). Put Arrow's libraries on LD_LIBRARY_PATH.",
                path.string(), dlerror());
  }
  return reinterpret_cast<decltype(&preftune_open_arrow)>(entry);
}

// A stream that is cut between two batches lacks nothing but its end marker. The format lets a writer leave that out,
// but Arrow's own writers do so only if they are not closed.
[[noreturn]] void refuse_open_end(const fs::path& path) {
  throw InputError(
      "{}: this Arrow stream has no end marker, so it was cut short, or its writer was not closed. Copy or save it "
      "again.",
      path.string());
}

// Turns the module's exceptions into ours.
class ModuleReader : public RecordReader {
 public:
  ModuleReader(fs::path path, ArrowFormat format) : path_(std::move(path)), format_(format) {
    const auto open = load_entry(path_, format);
    try {
      reader_.reset(open(path_.c_str(), format));
    } catch (const std::exception& failure) {
      refuse(failure);
    }
  }

  std::optional<FileRecord> next() override {
    if (has_ended_) return std::nullopt;
    try {
      if (std::optional<FileRecord> record = reader_->next()) return record;
    } catch (const std::exception& failure) {
      refuse(failure);
    }
    has_ended_ = true;
    if (reader_->lacks_end_marker()) refuse_open_end(path_);
    return std::nullopt;
  }
  double progress() const override { return reader_->progress(); }
  std::optional<int64_t> records() const override { return reader_->records(); }

 private:
  [[noreturn]] void refuse(const std::exception& failure) const {
    const std::string_view reason = failure.what();
    throw InputError("{}: cannot be read as {} ({}). Copy or save it again.", path_.string(), name_of(format_),
                     reason.substr(0, reason.find('\n')));
  }

  fs::path path_;
  ArrowFormat format_;
  std::unique_ptr<RecordReader> reader_;
  bool has_ended_ = false;
};

}  // namespace

fs::path arrow_module() {
  return fs::read_symlink("/proc/self/exe").parent_path().parent_path() / "lib/preftune/arrow.so";
}

std::unique_ptr<RecordReader> read_with_arrow(const fs::path& path, ArrowFormat format) {
  return std::make_unique<ModuleReader>(path, format);
}

}  // namespace preftune::data
