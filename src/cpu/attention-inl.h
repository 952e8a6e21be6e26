// What both passes of attention do to a tile: gather heads into factors, and turn products into masked scores.
// A tile of scores has a row for each key and a column for each query.
//
// Highway includes this once for each target, hence the guard that toggles.
#if defined(PREFTUNE_CPU_ATTENTION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PREFTUNE_CPU_ATTENTION_INL_H
#undef PREFTUNE_CPU_ATTENTION_INL_H
#else
#define PREFTUNE_CPU_ATTENTION_INL_H
#endif

#include <limits>

#include "cpu/query_tile.h"
#include "cpu/tile_product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace preftune::cpu::HWY_NAMESPACE {

// Beyond the last head the row is empty, and so reads as zeros.
HWY_INLINE Row head_of(const Tensor& tensor, const Places& places, int64_t index, int64_t size) {
  if (index >= places.count) return {nullptr, tensor.dtype, 0};
  return row_of(tensor, places.row[index], Range{0, size}.shifted(places.head[index] * size));
}

// A row for each head, for a product over the head's values. `rows` may exceed the number of heads.
template <bool kPairs>
HWY_NOINLINE void gather_for_dots(Tile tile, Tensor tensor, const Places& places, int64_t rows, int64_t size) {
  if constexpr (kPairs) tensor.dtype = DType::kBf16;  // As it is already: this lets the compiler drop the branches.
  for (int64_t row = 0; row < rows; ++row) {
    Row head = head_of(tensor, places, row, size);
    if constexpr (kPairs) head = {head.data, DType::kFp32, head.size / 2};
    for (int64_t i = 0; i < tile.stride; i += kLanes) store(tile[row] + i, load(head, i));
  }
}

// The same for a product over the heads.
template <bool kPairs>
HWY_NOINLINE void gather_for_sums(Tile tile, Tensor tensor, const Places& places, int64_t rows, int64_t size) {
  if constexpr (kPairs) tensor.dtype = DType::kBf16;
  for (int64_t row = 0; row < rows; row += 2) {
    const Row even = head_of(tensor, places, row, size);
    const Row odd = head_of(tensor, places, row + 1, size);
    for (int64_t i = 0; i < tile.stride; i += kLanes) {
      if (kPairs && i + kLanes <= odd.size) {  // The values need no rounding.
        const auto low = hn::ShiftRight<16>(hn::BitCast(kWords, load_whole(even, i)));
        store(tile[row / 2] + i, hn::Or(hn::BitCast(kFloats, low), load_whole(odd, i)));
      } else {
        store_two_rows<kPairs>(tile, row, i, load(even, i), load(odd, i));
      }
    }
  }
}

// A tile of k or v as the left factor of a product over the head's values. Where it already consists of aligned words
// it is read in place, so that waiting for memory overlaps with arithmetic.
template <bool kPairs>
HWY_INLINE Factor keys_for_dots(Tile spare, const Tensor& tensor, const Places& keys, int64_t rows, int64_t size) {
  const void* first = head_of(tensor, keys, 0, size).data;
  const int64_t pitch = tensor.stride * size_of(tensor.dtype);
  const bool in_words =
      (kPairs || tensor.dtype == DType::kFp32) && (reinterpret_cast<uintptr_t>(first) | pitch) % 4 == 0;
  if (in_words && keys.consecutive && rows == keys.count) return {static_cast<const float*>(first), pitch / 4, 1};
  gather_for_dots<kPairs>(spare, tensor, keys, rows, size);
  return as_is(spare);
}

// The length of a row from gather_for_dots.
template <bool kPairs>
constexpr int64_t words_in(int64_t padded_size) {
  return kPairs ? round_up(padded_size / 2, kLanes) : padded_size;
}

// Writes each column of `sums`, times its scale, to its head. `spare` has room for the transpose.
HWY_NOINLINE inline void scatter_columns(const Tensor& tensor, const Places& places, int64_t size, Tile sums,
                                         const float* scales, Tile spare) {
  transpose(spare, sums, size, places.count);
  for (int64_t lane = 0; lane < places.count; ++lane) {
    const Row head = head_of(tensor, places, lane, size);
    for (int64_t i = 0; i < size; i += kLanes) store(head, i, splat(scales[lane]) * load(spare[lane] + i));
  }
}

// Turns q . k into scores, for one vector of queries and one tile of keys.
class Scorer {
 public:
  HWY_INLINE Scorer(const op::Attention& attention, const KeyTile& keys, const int32_t* positions)
      : distances_(hn::LoadU(kIntegers, positions) - hn::Set(kIntegers, keys.position)),
        scale_(splat(attention.soft_cap > 0 ? attention.scale / attention.soft_cap : attention.scale)),
        soft_cap_(attention.soft_cap),
        window_(attention.window > 0 ? attention.window : std::numeric_limits<int32_t>::max()),
        keys_(keys.places.count),
        first_masked_(keys.masked ? 0 : keys_) {}

  HWY_INLINE Vector score(Vector dot) const {
    return soft_cap_ > 0 ? splat(soft_cap_) * tanh(dot * scale_) : dot * scale_;
  }

  // `gradient`, from after the soft cap to before it.
  HWY_INLINE Vector through_cap(Vector gradient, Vector score) const {
    if (soft_cap_ <= 0) return gradient;
    const Vector t = score * splat(1 / soft_cap_);
    return hn::NegMulAdd(t * t, gradient, gradient);
  }

  // Minus infinity for the queries that do not see the key, and for all if the key is padding.
  HWY_INLINE Vector mask(Vector score, int64_t key) const {
    if (key < first_masked_) return score;
    const auto distance = distances_ - hn::Set(kIntegers, key);
    const auto seen =
        hn::And(distance > hn::Set(kIntegers, -1), distance < hn::Set(kIntegers, key < keys_ ? window_ : 0));
    return hn::IfThenElse(hn::RebindMask(kFloats, seen), score, splat(-std::numeric_limits<float>::infinity()));
  }

 private:
  static constexpr hn::RebindToSigned<Floats> kIntegers{};

  hn::Vec<hn::RebindToSigned<Floats>> distances_;  // From the first key to each query.
  Vector scale_;
  float soft_cap_;
  int32_t window_;
  int64_t keys_;
  int64_t first_masked_;
};

}  // namespace preftune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
