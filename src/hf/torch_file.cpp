#include "hf/torch_file.h"

#include <algorithm>
#include <array>

#include "hf/pickle.h"
#include "hf/zip_archive.h"
#include "tensor/boxes.h"

namespace preftune::hf {
namespace {

using Kind = PickleObject::Kind;

struct ElementType {
  std::string_view global;
  std::string_view name;
  int64_t bytes;
  std::optional<DType> dtype;
};

// The older types each have a class of storage. The newer ones are views of an untyped storage.
constexpr auto kElementTypes = std::to_array<ElementType>({
    {"torch.FloatStorage", "F32", 4, DType::kFp32},
    {"torch.BFloat16Storage", "BF16", 2, DType::kBf16},
    {"torch.HalfStorage", "F16", 2, DType::kFp16},
    {"torch.DoubleStorage", "F64", 8},
    {"torch.BoolStorage", "BOOL", 1},
    {"torch.ByteStorage", "U8", 1},
    {"torch.CharStorage", "I8", 1},
    {"torch.ShortStorage", "I16", 2},
    {"torch.IntStorage", "I32", 4},
    {"torch.LongStorage", "I64", 8},
    {"torch.ComplexFloatStorage", "C64", 8},
    {"torch.ComplexDoubleStorage", "C128", 16},
    {"torch.storage.UntypedStorage", "U8", 1},
    {"torch.uint16", "U16", 2},
    {"torch.uint32", "U32", 4},
    {"torch.uint64", "U64", 8},
    {"torch.float8_e4m3fn", "F8_E4M3", 1},
    {"torch.float8_e5m2", "F8_E5M2", 1},
});

constexpr std::string_view kTensorV2 = "torch._utils._rebuild_tensor_v2";
constexpr std::string_view kTensorV3 = "torch._utils._rebuild_tensor_v3";
constexpr std::string_view kParameter = "torch._utils._rebuild_parameter";
constexpr std::string_view kLegacyMagic = "\x6C\xFC\x9C\x46\xF9\x20\x6A\xA8\x50\x19";
constexpr size_t kMaxAxes = 16;
// A pickle can name one object many times at no cost, and each tensor keeps a copy of its storage's key.
constexpr size_t kMaxTensors = 200'000;
constexpr size_t kMaxKeyBytes = 256;

const ElementType* find_type(std::string_view global) {
  const auto* type = std::ranges::find(kElementTypes, global, &ElementType::global);
  return type == kElementTypes.end() ? nullptr : type;
}

bool is_known(const std::string& global) {
  return global == kTensorV2 || global == kTensorV3 || global == kParameter || find_type(global) != nullptr;
}

bool is_dense(const StoredTensor& tensor) {
  int64_t step = 1;
  for (size_t axis = tensor.shape.size(); axis-- > 0; step *= tensor.shape[axis]) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != step) return false;
  }
  return true;
}

class TorchFile {
 public:
  explicit TorchFile(const std::filesystem::path& path)
      : file_(std::make_shared<io::File>(path, io::File::Mode::kRead)) {}

  std::map<std::string, StoredTensor> list() {
    refuse_lfs_pointer(*file_);
    if (is_zip_archive(*file_)) {
      read_archive();
    } else {
      read_legacy();
    }
    std::map<std::string, StoredTensor> tensors;
    for (auto& [name, view] : views_) {
      place(name, view);
      tensors.emplace(name, std::move(view.tensor));
    }
    return tensors;
  }

 private:
  struct View {
    StoredTensor tensor;
    std::string storage;
    int64_t offset = 0;  // In elements.
    int64_t element_bytes = 0;
  };

  // Every member lies in one folder, which is named after the file as it was first saved.
  void read_archive() {
    std::map<std::string, Range> members;
    for (const auto& [name, bytes] : list_zip_members(*file_)) members[name.substr(name.find('/') + 1)] = bytes;
    if (const auto order = members.find("byteorder"); order != members.end()) {
      check_byte_order(order->second.size() == 6 && FileCursor(*file_, order->second).text(6) == "little");
    }
    if (!members.contains("data.pkl")) fail("is a zip archive, but not one that torch.save wrote");
    FileCursor in(*file_, members.at("data.pkl"));
    read_views(in);
    constexpr std::string_view kFolder = "data/";
    for (const auto& [name, bytes] : members) {
      if (name.starts_with(kFolder)) storages_[name.substr(kFolder.size())] = bytes;
    }
  }

  // Five pickles, then each storage as its length in elements and its values, which are always little-endian.
  void read_legacy() {
    FileCursor in(*file_, {0, file_->size()});
    if (Pickle(in, is_known).root().text != kLegacyMagic) fail("is not a file that torch.save wrote");
    const Pickle version(in, is_known);
    const Pickle host(in, is_known);
    read_views(in);
    const Pickle keys(in, is_known);
    for (size_t index = 0; index < keys.root().items.size(); ++index) {
      const std::string& key = item(keys.root(), index, Kind::kText).text;
      if (!storage_widths_.contains(key)) fail("holds tensors outside its dictionary's top level");
      const int64_t elements = in.number<int64_t>();
      if (elements < 0 || elements > in.left()) fail("is truncated");
      storages_[key] = in.skip(elements * storage_widths_.at(key));
    }
  }

  void read_views(FileCursor& in) {
    const Pickle pickle(in, is_known);
    const PickleObject& root = pickle.root();
    if (root.kind != Kind::kDictionary) fail("does not hold a dictionary of tensors");
    if (root.items.size() > 2 * kMaxTensors) fail(fmt::format("lists more than {} tensors", kMaxTensors));
    for (size_t index = 0; index < root.items.size(); index += 2) {
      const PickleObject& value = *root.items[index + 1];
      if (value.kind != Kind::kCall) continue;
      const std::string& name = item(root, index, Kind::kText).text;
      views_[name] = view_of(value.text == kParameter ? item(value, 0, Kind::kCall) : value);
    }
  }

  // The arguments are the storage, the offset, the shape, the strides, requires_grad, hooks and, in v3, the type.
  // The storage is "storage", its class, its key, its device and its length.
  View view_of(const PickleObject& call) {
    check(call.text == kTensorV2 || call.text == kTensorV3);
    // One more argument would mark the values as negated or conjugated.
    const size_t arguments = call.text == kTensorV3 ? 7 : 6;
    check(call.items.size() == arguments || (call.items.size() > arguments && call.items[arguments]->items.empty()));
    const PickleObject& storage = item(call, 0, Kind::kPersistentId);
    // One more would make the storage a view of another, as they were before PyTorch 1.0.
    check(storage.items.size() <= 5 || storage.items[5]->kind == Kind::kNone);
    const ElementType& storage_type = type_at(storage, 1);
    const ElementType& type = call.text == kTensorV3 ? type_at(call, 6) : storage_type;
    // Member by member: GCC destroys a nested aggregate twice if a later initialiser throws.
    View view{.element_bytes = type.bytes};
    view.storage = item(storage, 2, Kind::kText).text;
    check(view.storage.size() <= kMaxKeyBytes);
    view.offset = item(call, 1, Kind::kInteger).integer;
    view.tensor = {.file = file_, .type = std::string(type.name), .dtype = type.dtype};
    view.tensor.shape = counts_at(call, 2);
    view.tensor.strides = counts_at(call, 3);
    const std::optional<int64_t> elements = count_elements(view.tensor.shape);
    check(elements && view.offset >= 0 && view.tensor.strides.size() == view.tensor.shape.size());
    view.tensor.elements = *elements;
    storage_widths_[view.storage] = storage_type.bytes;
    return view;
  }

  void place(const std::string& name, View& view) const {
    StoredTensor& tensor = view.tensor;
    if (!storages_.contains(view.storage)) fail("lacks the values of " + name);
    if (tensor.elements == 0) return;
    const Range storage = storages_.at(view.storage);
    const int64_t capacity = storage.size() / view.element_bytes;
    const std::string too_short = "holds too few values for " + name;
    int64_t last = view.offset;
    if (last >= capacity) fail(too_short);
    for (size_t axis = 0; axis < tensor.shape.size(); ++axis) {
      const int64_t steps = tensor.shape[axis] - 1;
      if (steps > 0 && tensor.strides[axis] > (capacity - 1 - last) / steps) fail(too_short);
      if (steps == 0) tensor.strides[axis] = 1;  // It may be anything, and must not overflow an offset.
      last += steps * tensor.strides[axis];
    }
    tensor.bytes = Range{view.offset, last + 1}.scaled(view.element_bytes).shifted(storage.begin);
    if (is_dense(tensor)) tensor.strides.clear();
  }

  const PickleObject& item(const PickleObject& parent, size_t index, Kind kind) const {
    check(index < parent.items.size() && parent.items[index]->kind == kind);
    return *parent.items[index];
  }

  const ElementType& type_at(const PickleObject& parent, size_t index) const {
    const ElementType* type = find_type(item(parent, index, Kind::kGlobal).text);
    check(type != nullptr);
    return *type;
  }

  std::vector<int64_t> counts_at(const PickleObject& parent, size_t index) const {
    const PickleObject& sequence = item(parent, index, Kind::kSequence);
    check(sequence.items.size() <= kMaxAxes);
    std::vector<int64_t> counts(sequence.items.size());
    for (size_t axis = 0; axis < counts.size(); ++axis) {
      counts[axis] = item(sequence, axis, Kind::kInteger).integer;
      check(counts[axis] >= 0);
    }
    return counts;
  }

  void check_byte_order(bool is_little) const {
    if (is_little) return;
    throw InputError("{}: is not little-endian. Load the model in transformers, and call save_pretrained.",
                     file_->path().string());
  }

  void check(bool holds) const {
    if (!holds) fail("describes a tensor in a way that cannot be read");
  }

  [[noreturn]] void fail(const std::string& fault) const { throw damaged_weights(file_->path(), fault); }

  std::shared_ptr<const io::File> file_;
  std::map<std::string, View> views_;              // By the tensor's name.
  std::map<std::string, Range> storages_;          // By key.
  std::map<std::string, int64_t> storage_widths_;  // The bytes of one element, by key.
};

}  // namespace

std::map<std::string, StoredTensor> list_torch_tensors(const std::filesystem::path& path) {
  return TorchFile(path).list();
}

}  // namespace preftune::hf
