#include "text/bpe.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <limits>
#include <utility>

#include "base/error.h"
#include "text/byte_alphabet.h"
#include "text/unicode.h"

namespace preftune::text {
namespace {

constexpr std::string_view kSpaceMark = "▁";

}  // namespace

Bpe::Bpe(Vocabulary vocabulary, const MergeList& merges, BpeOptions options)
    : vocabulary_(std::move(vocabulary)), options_(std::move(options)), merges_(std::bit_ceil(2 * merges.size() + 1)) {
  for (size_t rank = 0; rank < merges.size(); ++rank) {
    const auto id_of = [&](std::string_view token) {
      if (const std::optional<int32_t> id = vocabulary_.id_of(token)) return *id;
      throw InputError("merge {} needs the token \"{}\", which is not in the vocabulary", rank + 1, token);
    };
    const Merge merge{id_of(merges.left(rank)), id_of(merges.right(rank)), static_cast<int32_t>(rank),
                      id_of(merges.joined(rank))};
    merges_[find_slot(merge.left, merge.right)] = merge;
  }
  for (int byte = 0; options_.byte_fallback && byte < 256; ++byte) {
    byte_ids_[byte] = vocabulary_.id_of(to_byte_token(byte));
  }
  find_cuts(merges);
}

// To a SentencePiece model a whole text is one word. But where no merge can join two neighbours, the parts on either
// side merge as they would alone, and those are short enough to cache. The neighbours must be tokens as they stand,
// and an id must have one spelling, for the merges' spellings to tell.
void Bpe::find_cuts(const MergeList& merges) {
  if (!vocabulary_.id_of(kSpaceMark) || vocabulary_.has_shared_ids()) return;
  for (int byte = 0; byte < 0x80; ++byte) {
    cut_after_[byte] = vocabulary_.id_of(std::string(1, static_cast<char>(byte))).has_value();
  }
  for (size_t rank = 0; rank < merges.size(); ++rank) {
    if (!merges.right(rank).starts_with(kSpaceMark) || merges.left(rank).empty()) continue;
    cut_after_.reset(static_cast<uint8_t>(merges.left(rank).back()));
  }
}

size_t Bpe::first_part_size(std::string_view word) const {
  for (size_t at = 1; at < word.size(); ++at) {
    if (word[at] == kSpaceMark[0] && cut_after_[static_cast<uint8_t>(word[at - 1])] &&
        word.substr(at).starts_with(kSpaceMark)) {
      return at;
    }
  }
  return word.size();
}

size_t Bpe::find_slot(int32_t left, int32_t right) const {
  const uint64_t key = static_cast<uint64_t>(left) * Vocabulary::kIdLimit + right;
  const size_t mask = merges_.size() - 1;
  size_t slot = (key * 0x9E3779B97F4A7C15 >> 38) & mask;  // Fibonacci hashing: the high bits mix best.
  while (merges_[slot].left >= 0 && (merges_[slot].left != left || merges_[slot].right != right)) {
    slot = (slot + 1) & mask;
  }
  return slot;
}

void Bpe::encode(std::string_view word, std::vector<int32_t>& ids) const {
  if (word.size() > std::numeric_limits<int32_t>::max()) throw InputError("a text of over 2 GiB cannot be tokenized");
  if (options_.ignore_merges) {
    if (const std::optional<int32_t> id = vocabulary_.id_of(word)) return ids.push_back(*id);
  }
  while (!word.empty()) {
    const std::string_view part = word.substr(0, first_part_size(word));
    word.remove_prefix(part.size());
    cache_.append(part, ids, [&] {
      const size_t first = ids.size();
      append_characters(part, ids);
      apply_merges(ids, first);
    });
  }
}

void Bpe::append_characters(std::string_view word, std::vector<int32_t>& ids) const {
  // As in Hugging Face's tokenizers, an unknown token waits for the next known character, even past fallback bytes.
  bool unknown_waits = false;
  const auto flush_unknown = [&] {
    if (!std::exchange(unknown_waits, false)) return;
    const std::optional<int32_t> id = vocabulary_.id_of(*options_.unknown_token);
    if (!id) throw InputError("the tokenizer's unk_token \"{}\" is not in its vocabulary", *options_.unknown_token);
    ids.push_back(*id);
  };
  const auto byte_id = [&](char byte) { return byte_ids_[static_cast<uint8_t>(byte)]; };
  for (size_t begin = 0, end = 0; begin < word.size(); begin = end) {
    next_character(word, end);
    const std::string_view character = word.substr(begin, end - begin);
    if (const std::optional<int32_t> id = vocabulary_.id_of(character)) {
      flush_unknown();
      ids.push_back(*id);
    } else if (std::ranges::all_of(character, [&](char byte) { return byte_id(byte).has_value(); })) {
      for (const char byte : character) ids.push_back(*byte_id(byte));
    } else if (options_.unknown_token) {
      if (!options_.fuse_unknown) flush_unknown();
      unknown_waits = true;
    }
  }
  flush_unknown();
}

// Merges the symbols from `first` on in place. They form a linked list, and a heap holds the pairs that could merge,
// by rank and then by position. A pair that a merge has broken stays in the heap, and is dropped when it comes up.
void Bpe::apply_merges(std::vector<int32_t>& ids, size_t first) const {
  constexpr int32_t kMergedAway = -1;
  struct Links {
    int32_t previous;
    int32_t next;
  };
  struct Candidate {
    uint64_t order;  // The rank above the position.
    int32_t joined;
    bool operator<(const Candidate& other) const { return order > other.order; }
  };
  thread_local std::vector<Links> links;
  thread_local std::vector<Candidate> heap;

  int32_t* const symbols = ids.data() + first;
  const auto count = static_cast<int32_t>(ids.size() - first);
  links.resize(count);
  heap.clear();
  const auto merge_at = [&](int32_t position) {
    if (position < 0 || symbols[position] == kMergedAway || links[position].next == count) return Merge();
    return merges_[find_slot(symbols[position], symbols[links[position].next])];
  };
  const auto offer = [&](int32_t position) {
    const Merge merge = merge_at(position);
    if (merge.left < 0) return;
    heap.push_back({static_cast<uint64_t>(merge.rank) << 32 | static_cast<uint32_t>(position), merge.joined});
    std::push_heap(heap.begin(), heap.end());
  };
  for (int32_t position = 0; position < count; ++position) {
    links[position] = {position - 1, position + 1};
    offer(position);
  }
  while (!heap.empty()) {
    std::pop_heap(heap.begin(), heap.end());
    const Candidate best = heap.back();
    heap.pop_back();
    const auto position = static_cast<int32_t>(best.order);
    if (merge_at(position).joined != best.joined) continue;
    Links& link = links[position];
    symbols[position] = best.joined;
    symbols[link.next] = kMergedAway;
    link.next = links[link.next].next;
    if (link.next < count) links[link.next].previous = position;
    offer(link.previous);
    offer(position);
  }
  ids.erase(std::remove(ids.end() - count, ids.end(), kMergedAway), ids.end());
}

}  // namespace preftune::text
