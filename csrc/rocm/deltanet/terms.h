// Gives the matrix tile an fp32 factor as a sum of 16-bit terms. Their products are exact, so the state loses nothing
// that fp32 arithmetic would keep.
#pragma once

#include "deltanet/kernel_list.h"
#include "platform/mma_chain.h"

namespace vllm_rocm {

// Takes the leading term off two values, and returns those terms as a pair.
template <class T>
DEVICE uint32_t take_term(Float2& rest) {
  const bool is_bf16 = std::is_same_v<T, bf16>;
  // Cutting is as exact here as rounding, which many archs would need several instructions for.
  const uint32_t pair = is_bf16 ? join_halves(bit_cast<uint32_t>(rest.low), bit_cast<uint32_t>(rest.high), true)
                                : narrow_pair<T>(rest.low, rest.high);
  const Float2 taken = widen_pair<T>(pair);
  rest = {rest.low - taken.low, rest.high - taken.high};
  return pair;
}

// The x operands of two tiles of accumulators, largest term first.
template <class G, class T>
struct Terms {
  using Tile = MatrixTile<G>;
  typename Tile::Operand term[kExactTerms];

  // value(half, r, c) is the element at row r and column c of one of the two tiles.
  template <class Value>
  DEVICE explicit Terms(Value value) {
    Float2 rests[2][Tile::kRows][Tile::kCols / 2];
    for_each_pair([&](int half, int r, int i)
                      INLINE_LAMBDA { rests[half][r][i] = {value(half, r, 2 * i), value(half, r, 2 * i + 1)}; });
    UNROLL
    for (int t = 0; t < kExactTerms; ++t) {
      typename Tile::Operand operand;
      for_each_pair([&](int half, int r, int i)
                        INLINE_LAMBDA { MatrixChain<G>::word(operand, r, half, i) = take_term<T>(rests[half][r][i]); });
      term[t] = operand;
    }
  }

 private:
  static_assert(!MatrixChain<G>::kMirrored);

  template <class F>
  static DEVICE void for_each_pair(F f) {
    unrolled<2 * Tile::kRows, Tile::kCols / 2>([&](int row, int i) INLINE_LAMBDA { f(row % 2, row / 2, i); });
  }
};

// fp16 has too little range for three terms. So each row is multiplied by a power of two that brings its largest
// element near 2^14, and the row's sums by the inverse.
template <class G, class T>
class RowScales {
  using Tile = MatrixTile<G>;
  static constexpr bool kIsNeeded = std::is_same_v<T, f16>;

 public:
  template <int Tiles>
  DEVICE explicit RowScales(const typename Tile::Acc (&tiles)[Tiles]) {
    UNROLL
    for (int r = 0; r < (kIsNeeded ? Tile::kRows : 0); ++r) {
      float largest = 0x1p-100f;
      unrolled<Tiles, Tile::kCols>(
          [&](int j, int c) INLINE_LAMBDA { largest = maximum(largest, __builtin_fabsf(tiles[j].at[r][c])); });
      inverse_[r] = (bit_cast<uint32_t>(Tile::row_max(largest)) & 0x7f800000u) - (14u << 23);
    }
  }

  DEVICE float scaled(int r, float value) const {
    return kIsNeeded ? value * bit_cast<float>(0x7f000000u - inverse_[r]) : value;
  }
  DEVICE float unscaled(int r, float sum) const { return kIsNeeded ? sum * bit_cast<float>(inverse_[r]) : sum; }

 private:
  uint32_t inverse_[Tile::kRows] = {};
};

}  // namespace vllm_rocm
