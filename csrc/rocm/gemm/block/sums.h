// A wave's sums in the block GEMM, for the loops on dot2 and for those on the matrix unit.
//
// Both kinds have for_each_sum(f), which calls f(part, token, row, sum). The epilogue adds a sum's parts.
#pragma once

#include "gemm/kernel_list.h"
#include "platform/mma.h"
#include "platform/packed.h"

namespace vllm_rocm {

DEVICE void add_scaled(float& sum, float product, float scale) {
  sum = fused_multiply_add(product, scale, sum);
  anchor(sum);
}

// A lane has one row of each row tile, in one step of an iteration. Each step's lanes have a part of a sum.
template <class G, class Config>
struct DotSums {
  static constexpr int kTokens = Config::kTile.tokens;
  static constexpr int kRowTiles = Config::kTile.rows / kTileRows;

  float at[kTokens][kRowTiles] = {};

  static DEVICE uint32_t row() { return lane_index<G>() & (kTileRows - 1); }
  static DEVICE uint32_t own_step() { return lane_index<G>() / kTileRows; }

  // Multiplies one vector of the staged X by decode(i), which is that of row tile i. Decoding all the vectors, or
  // reading all of X, at once would spill, so `finishes` keeps the next ones behind this.
  template <class X, class Decode>
  static DEVICE void add_vector(float (&products)[kTokens][kRowTiles], const X& x, int vector, Decode decode,
                                bool finishes) {
    Bytes16 tokens[kTokens];
    UNROLL
    for (int t = 0; t < kTokens; ++t) {
      tokens[t] = x.vector(own_step(), t, vector);
    }
    Bytes16 w[kRowTiles];
    UNROLL
    for (int i = 0; i < kRowTiles; ++i) {
      w[i] = decode(i);
    }
    add_products<f16>(products, w, tokens);
    if (finishes) {
      unrolled<kTokens, kRowTiles>([&](int t, int i) INLINE_LAMBDA { anchor(products[t][i]); });
      scheduling_barrier();
    }
  }

  template <class F>
  DEVICE void for_each_sum(F f) const {
    unrolled<kTokens, kRowTiles>([&](int t, int i) INLINE_LAMBDA { f(own_step(), t, 16 * i + row(), at[t][i]); });
  }
};

// A sum is in one part, unless each lane group has summed other chunks.
template <class G, class Config>
struct MatrixSums {
  using Tile = MatrixTile<G>;
  static constexpr int kTokens = Config::kTile.tokens;
  static constexpr int kRowTiles = Config::kTile.rows / kTileRows;
  static constexpr int kTokenTiles = (kTokens + 15) / 16;
  static constexpr int kTileTokens = min_of(kTokens, 16);
  static constexpr int kLaneColumns = min_of(kTokens, Tile::template kLiveCols<kTileTokens>);

  typename Tile::Acc at[kRowTiles][kTokenTiles] = {};

  template <class F>
  DEVICE void for_each_sum(F f) const {
    if constexpr (has_a_column_for_each_chunk(Config::kTile)) {
      unrolled<kRowTiles, Tile::kRows>(
          [&](int i, int r) INLINE_LAMBDA { f(Tile::group(), 0, 16 * i + Tile::row(r), at[i][0].at[r][0]); });
      return;
    }
    unrolled<kTokenTiles, kLaneColumns>([&](int t, int c) INLINE_LAMBDA {
      if (const int token = 16 * t + Tile::col(c); token < kTokens) {
        unrolled<kRowTiles, Tile::kRows>([&](int i, int r)
                                             INLINE_LAMBDA { f(0, token, 16 * i + Tile::row(r), at[i][t].at[r][c]); });
      }
    });
  }
};

}  // namespace vllm_rocm
