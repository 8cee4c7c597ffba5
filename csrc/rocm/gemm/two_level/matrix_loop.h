// The block GEMM's iteration on the matrix unit, for one two-level type.
//
// A lane has whole chunks, and applies their groups' scales as it decodes them. The instructions of a step then share
// one sum, which the block's scale multiplies in fp32. Mins take one more instruction, with the sums of X.
#pragma once

#include "gemm/block/sums.h"
#include "gemm/two_level/readers.h"
#include "gemm/two_level/x_block.h"

namespace vllm_rocm {

template <class G, class Decoder, class Config>
class TwoLevelMatrixLoop {
  using Tile = MatrixTile<G>;
  using Operand = typename Tile::Operand;
  using Sums = MatrixSums<G, Config>;
  static constexpr int kRowTiles = Sums::kRowTiles;
  static constexpr int kTokenTiles = Sums::kTokenTiles;
  using Products = typename Tile::Acc[kRowTiles][kTokenTiles];

  // A lane with several chunks of a row has no registers to decode them all at once, or to load the extras early.
  static constexpr bool kIsShortOfRegisters = Tile::kVectors > 1;
  static constexpr int kExtrasAt = kIsShortOfRegisters || Sums::kTokens > 8 ? 3 : 0;

 public:
  static constexpr int kDepth = pipeline_depth(Config::kTile, G::kSimd);
  static constexpr XSums kXSums = Decoder::kHasMins ? XSums::kHalves : XSums::kNone;

  DEVICE TwoLevelMatrixLoop(const BlockArgs& args, const RowRange& range)
      : rows_(args, range, Tile::row(0), Tile::group()) {}

  DEVICE void fetch(uint32_t iteration) {
    UNROLL
    for (int d = 0; d < kDepth; ++d) {
      const uint32_t step = rows_.clamped(iteration * kDepth + d);
      UNROLL
      for (uint32_t v = 0; v < Tile::kVectors; ++v) {
        for_each_row([&](int i, uint32_t r) INLINE_LAMBDA {
          const Later later{v * Tile::kGroups, 8 * r};
          rows_[i].template read_codes<(Tile::kGroups > 1)>(chunks_[d][i][r][v], step, later);
          rows_[i].read_entry(chunks_[d][i][r][v], step, later);
        });
      }
      for_each_row([&](int i, uint32_t r) INLINE_LAMBDA { blocks_[d][i][r] = rows_[i].read_block(step, {0, 8 * r}); });
    }
  }

  template <class X>
  DEVICE void multiply(Sums& sums, const X& x) const {
    UNROLL
    for (int d = 0; d < kDepth; ++d) {
      Operand extras[kTokenTiles];
      Products products = {};
      for_each_row([&](int i, int r) INLINE_LAMBDA { products[i][0].at[r][0] = zero_after(block(d, i, r).scale); });
      UNROLL
      for (int j = 0; j < 4; ++j) {
        UNROLL
        for (int t = 0; t < kTokenTiles && j == kExtrasAt; ++t) {
          extras[t] = x.extras(d, t);
        }
        add_vectors(products, x, d, j);
      }
      Products mins = {};
      if constexpr (Decoder::kHasMins) {
        add_mins(mins, extras, d);
      }
      unrolled<kTokenTiles, Sums::kLaneColumns>([&](int t, int c) INLINE_LAMBDA {
        const float factor = X::factor(extras[t], c);
        for_each_row([&](int i, int r) INLINE_LAMBDA {
          float product = products[i][t].at[r][c] * block(d, i, r).scale;
          if constexpr (Decoder::kHasMins) {
            product = fused_multiply_add(mins[i][t].at[r][c], block(d, i, r).offset, product);
          }
          add_scaled(sums.at[i][t].at[r][c], product, factor);
        });
      });
    }
  }

 private:
  template <class F>
  static DEVICE void for_each_row(F f) {
    unrolled<kRowTiles, Tile::kRows>(f);
  }

  DEVICE Affine block(int d, int i, int r) const { return Decoder::block(blocks_[d][i][r]); }

  // Vector j of each of the lane's chunks.
  template <class X>
  DEVICE void add_vectors(Products& products, const X& x, int d, int j) const {
    Operand w[kRowTiles];
    for_each_row([&](int i, int r) INLINE_LAMBDA {
      UNROLL
      for (int v = 0; v < Tile::kVectors; ++v) {
        w[i].vector[r][v] = chunks_[d][i][r][v].scaled(j);
      }
    });
    UNROLL
    for (int t = 0; t < kTokenTiles; ++t) {
      const Operand tokens = x.operand(d, j, t, false);
      UNROLL
      for (int i = 0; i < kRowTiles; ++i) {
        Tile::template multiply_add<f16, Sums::kTileTokens>(products[i][t], w[i], tokens);
      }
    }
    if constexpr (kIsShortOfRegisters) {
      unrolled<kRowTiles, kTokenTiles>([&](int i, int t) INLINE_LAMBDA { anchor(products[i][t].at[0][0]); });
      scheduling_barrier();
    }
  }

  // An operand whose first half is word(r, v, part) for both parts of each chunk.
  template <class Word>
  static DEVICE Operand by_part(Word word) {
    Operand operand{};
    unrolled<Tile::kRows, 2 * Tile::kVectors>(
        [&](int r, int at) INLINE_LAMBDA { operand.vector[r][at / 4].word[at % 4] = word(r, at / 2, at % 2); });
    return operand;
  }

  DEVICE void add_mins(Products& mins, const Operand (&extras)[kTokenTiles], int d) const {
    unrolled<kRowTiles, kTokenTiles>([&](int i, int t) INLINE_LAMBDA {
      const Operand w =
          by_part([&](int r, int v, int part) INLINE_LAMBDA { return chunks_[d][i][r][v].min_pair(part); });
      const Operand x =
          by_part([&](int r, int v, int part) INLINE_LAMBDA { return extras[t].vector[r][v].word[part]; });
      Tile::template multiply_add<f16, Sums::kTileTokens, 1>(mins[i][t], w, x);
    });
  }

  TileReaders<Decoder, kRowTiles> rows_;
  Decoder chunks_[kDepth][kRowTiles][Tile::kRows][Tile::kVectors];
  uint32_t blocks_[kDepth][kRowTiles][Tile::kRows];
};

}  // namespace vllm_rocm
