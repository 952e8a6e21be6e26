#include "hf/pickle.h"

#include <map>

namespace preftune::hf {
namespace {

using Kind = PickleObject::Kind;

// A tensor takes about 40 steps. Each step adds a bounded amount of memory, or pays for it from `kMaxBytes`.
constexpr int64_t kMaxSteps = 4'000'000;
constexpr int64_t kMaxBytes = 64 << 20;
constexpr int64_t kMaxTextBytes = 4096;
constexpr int64_t kMaxArguments = 16;
constexpr std::string_view kOrderedDict = "collections.OrderedDict";

// Python's pickletools describes each.
enum Opcode : uint8_t {
  kMark = '(',
  kEmptyTuple = ')',
  kStop = '.',
  kBinFloat = 'G',
  kBinInt = 'J',
  kBinInt1 = 'K',
  kBinInt2 = 'M',
  kNone = 'N',
  kBinPersId = 'Q',
  kReduce = 'R',
  kBinString = 'T',
  kShortBinString = 'U',
  kBinUnicode = 'X',
  kEmptyList = ']',
  kAppend = 'a',
  kBuild = 'b',
  kGlobal = 'c',
  kAppends = 'e',
  kBinGet = 'h',
  kLongBinGet = 'j',
  kBinPut = 'q',
  kLongBinPut = 'r',
  kSetItem = 's',
  kTuple = 't',
  kSetItems = 'u',
  kEmptyDict = '}',
  kProto = 0x80,
  kTuple1 = 0x85,
  kTuple2 = 0x86,
  kTuple3 = 0x87,
  kNewTrue = 0x88,
  kNewFalse = 0x89,
  kLong1 = 0x8A,
  kShortBinUnicode = 0x8C,
  kStackGlobal = 0x93,
  kMemoize = 0x94,
  kFrame = 0x95,
};

class Interpreter {
 public:
  Interpreter(FileCursor& in, const std::function<bool(const std::string&)>& is_known,
              std::deque<PickleObject>& objects)
      : in_(in), is_known_(is_known), objects_(objects) {}

  const PickleObject* run() {
    const int64_t start = in_.position();
    if (in_.number<uint8_t>() != kProto) in_.fail("is not a file that torch.save wrote");
    in_.skip(1);
    for (int64_t steps = 0; steps < kMaxSteps && in_.position() - start < kMaxBytes; ++steps) {
      const int64_t opcode = in_.number<uint8_t>();
      if (opcode == kStop) return &pop();
      step(opcode);
    }
    refuse(fmt::format("is too long, with over {} steps or {} MiB", kMaxSteps, kMaxBytes >> 20));
  }

 private:
  void step(int64_t opcode) {
    switch (opcode) {
      case kFrame:
        in_.skip(8);
        return;
      case kMark:
        return marks_.push_back(std::ssize(stack_));
      case kNone:
        return push({});
      case kNewFalse:
        return push_integer(0);
      case kNewTrue:
        return push_integer(1);
      case kBinInt1:
        return push_integer(in_.number<uint8_t>());
      case kBinInt2:
        return push_integer(in_.number<uint16_t>());
      case kBinInt:
        return push_integer(in_.number<int32_t>());
      case kLong1:
        return push_long(in_.text(in_.number<uint8_t>()));
      case kBinFloat:
        return push({.kind = Kind::kOtherNumber, .text = in_.text(8)});
      case kShortBinString:
      case kShortBinUnicode:
        return push_text(in_.number<uint8_t>());
      case kBinString:
      case kBinUnicode:
        return push_text(in_.number<uint32_t>());
      case kEmptyList:
      case kEmptyTuple:
        return push_sequence(0);
      case kTuple1:
      case kTuple2:
      case kTuple3:
        return push_sequence(opcode - kTuple1 + 1);
      case kTuple:
        return push_sequence(close_mark());
      case kEmptyDict:
        return push({.kind = Kind::kDictionary});
      case kAppend:
        return extend(Kind::kSequence, 1);
      case kAppends:
        return extend(Kind::kSequence, close_mark());
      case kSetItem:
        return extend(Kind::kDictionary, 2);
      case kSetItems:
        return extend(Kind::kDictionary, close_mark());
      case kBinPut:
        return remember(in_.number<uint8_t>());
      case kLongBinPut:
        return remember(in_.number<uint32_t>());
      case kMemoize:
        return remember(std::ssize(memo_));
      case kBinGet:
        return recall(in_.number<uint8_t>());
      case kLongBinGet:
        return recall(in_.number<uint32_t>());
      case kGlobal: {
        const std::string module = read_line();
        return push_global(module, read_line());
      }
      case kStackGlobal: {
        const std::string& name = pop(Kind::kText).text;
        return push_global(pop(Kind::kText).text, name);
      }
      case kReduce:
        return push_call();
      case kBinPersId:
        return push({.kind = Kind::kPersistentId, .items = pop_arguments()});
      case kBuild: {
        pop();  // A state_dict's attributes, which are the versions of its modules.
        return check(top().kind == Kind::kDictionary);
      }
      default:
        refuse(fmt::format("uses the opcode {:#04x}", opcode));
    }
  }

  void push(PickleObject object) { stack_.push_back(&objects_.emplace_back(std::move(object))); }
  void push_integer(int64_t value) { push({.kind = Kind::kInteger, .integer = value}); }
  void push_sequence(int64_t count) { push({.kind = Kind::kSequence, .items = pop_many(count)}); }

  void push_long(const std::string& bytes) {
    if (bytes.size() > sizeof(int64_t)) return push({.kind = Kind::kOtherNumber, .text = bytes});
    int64_t value = !bytes.empty() && static_cast<uint8_t>(bytes.back()) >= 0x80 ? -1 : 0;
    std::memcpy(&value, bytes.data(), bytes.size());
    push_integer(value);
  }

  void push_text(int64_t bytes) {
    if (bytes > kMaxTextBytes) refuse(fmt::format("holds a long text, of over {} bytes", kMaxTextBytes));
    push({.kind = Kind::kText, .text = in_.text(bytes)});
  }

  void push_global(const std::string& module, const std::string& name) {
    const std::string global = module + "." + name;
    if (global != kOrderedDict && !is_known_(global)) refuse("needs " + global + ", which is not run");
    push({.kind = Kind::kGlobal, .text = global});
  }

  void push_call() {
    const std::vector<const PickleObject*>& arguments = pop_arguments();
    const std::string& name = pop(Kind::kGlobal).text;
    if (name != kOrderedDict) return push({.kind = Kind::kCall, .text = name, .items = arguments});
    check(arguments.empty());
    push({.kind = Kind::kDictionary});
  }

  void extend(Kind kind, int64_t count) {
    const std::vector<const PickleObject*> items = pop_many(count);
    PickleObject& container = top();
    check(container.kind == kind && (kind != Kind::kDictionary || count % 2 == 0));
    container.items.insert(container.items.end(), items.begin(), items.end());
  }

  void remember(int64_t key) { memo_[key] = &top(); }

  void recall(int64_t key) {
    check(memo_.contains(key));
    stack_.push_back(memo_.at(key));
  }

  // The number of objects above the latest mark.
  int64_t close_mark() {
    check(!marks_.empty());
    const int64_t count = std::ssize(stack_) - marks_.back();
    marks_.pop_back();
    return count;
  }

  PickleObject& top() {
    check(!stack_.empty());
    return *stack_.back();
  }

  const PickleObject& pop() { return *pop_many(1).front(); }

  const PickleObject& pop(Kind kind) {
    check(top().kind == kind);
    return pop();
  }

  const std::vector<const PickleObject*>& pop_arguments() {
    check(std::ssize(top().items) <= kMaxArguments);
    return pop(Kind::kSequence).items;
  }

  std::vector<const PickleObject*> pop_many(int64_t count) {
    check(count >= 0 && count <= std::ssize(stack_));
    std::vector<const PickleObject*> items(stack_.end() - count, stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }

  std::string read_line() {
    std::string line;
    for (std::string letter = in_.text(1); letter != "\n"; letter = in_.text(1)) {
      line += letter;
      check(std::ssize(line) <= kMaxTextBytes);
    }
    return line;
  }

  void check(bool holds) const {
    if (!holds) in_.fail(fmt::format("its pickle is malformed before byte {}", in_.position()));
  }

  [[noreturn]] void refuse(const std::string& reason) const {
    throw InputError(
        "{}: its pickle {}. Only a dictionary of plain tensors can be read. Download the file again or, if you trust "
        "it, load the model in transformers and call save_pretrained.",
        in_.file().path().string(), reason);
  }

  FileCursor& in_;
  const std::function<bool(const std::string&)>& is_known_;
  std::deque<PickleObject>& objects_;
  std::vector<PickleObject*> stack_;
  std::vector<int64_t> marks_;
  std::map<int64_t, PickleObject*> memo_;
};

}  // namespace

Pickle::Pickle(FileCursor& in, const std::function<bool(const std::string&)>& is_known)
    : root_(Interpreter(in, is_known, objects_).run()) {}

}  // namespace preftune::hf
