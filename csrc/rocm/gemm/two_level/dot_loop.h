// The block GEMM's iteration on dot2, for one two-level type. A lane has one row of a step, as in block/dot_loop.h.
//
// It sums a group's exact codes by themselves, so both levels of scales are applied in fp32.
#pragma once

#include "gemm/block/sums.h"
#include "gemm/two_level/readers.h"
#include "gemm/two_level/x_block.h"

namespace vllm_rocm {

template <class G, class Decoder, class Config>
class TwoLevelDotLoop {
  using Sums = DotSums<G, Config>;
  static constexpr int kTokens = Config::kTile.tokens;
  static constexpr int kRowTiles = Sums::kRowTiles;
  static constexpr int kGroupVectors = 4 / Decoder::kParts;
  using Products = float[kTokens][kRowTiles];

 public:
  static constexpr int kDepth = G::kWave / kTileRows;
  static constexpr XSums kXSums = Decoder::kHasOffsets ? XSums::kFloat : XSums::kNone;

  DEVICE TwoLevelDotLoop(const BlockArgs& args, const RowRange& range) : rows_(args, range, Sums::row(), 0) {}

  DEVICE void fetch(uint32_t iteration) {
    const uint32_t step = rows_.clamped(iteration * kDepth + Sums::own_step());
    unrolled<kRowTiles, 4>([&](int i, uint32_t chunk)
                               INLINE_LAMBDA { rows_[i].read_entry(chunks_[i][chunk], step, {chunk}); });
    unrolled<4, kRowTiles>([&](uint32_t chunk, int i) INLINE_LAMBDA {
      rows_[i].template read_codes<false>(chunks_[i][chunk], step, {chunk});
    });
    UNROLL
    for (int i = 0; i < kRowTiles; ++i) {
      blocks_[i] = rows_[i].read_block(step);
    }
  }

  template <class X>
  DEVICE void multiply(Sums& sums, const X& x) const {
    Products scaled = {};
    Products offsets = {};
    unrolled<4, Decoder::kParts>([&](int chunk, int part)
                                     INLINE_LAMBDA { add_group(scaled, offsets, x, chunk, part); });
    unrolled<kTokens, kRowTiles>([&](int t, int i) INLINE_LAMBDA {
      const Affine block = Decoder::block(blocks_[i]);
      float product = scaled[t][i] * block.scale;
      if constexpr (Decoder::kHasOffsets) {
        product = fused_multiply_add(offsets[t][i] * (1.0f / TwoLevelFormat::kF16Divisor), block.offset, product);
      }
      add_scaled(sums.at[t][i], product, bit_cast<float>(extras(x, t, 0).word[2]));
    });
  }

 private:
  template <class X>
  static DEVICE Bytes16 extras(const X& x, int token, int chunk) {
    return x.vector(Sums::own_step(), token, kStepVectors + chunk);
  }

  template <class X>
  DEVICE void add_group(Products& scaled, Products& offsets, const X& x, int chunk, int part) const {
    Products products = {};
    UNROLL
    for (int j = part * kGroupVectors; j < (part + 1) * kGroupVectors; ++j) {
      const auto decode = [&](int i) INLINE_LAMBDA { return chunks_[i][chunk].unscaled(j); };
      Sums::add_vector(products, x, 4 * j + chunk, decode, kTokens > 1 || j % 2);
    }
    unrolled<kTokens, kRowTiles>([&](int t, int i) INLINE_LAMBDA {
      const Affine group = chunks_[i][chunk].group(part);
      add_scaled(scaled[t][i], products[t][i], group.scale);
      if constexpr (Decoder::kHasOffsets) {
        const Bytes16 sums = extras(x, t, chunk);
        const float sum = bit_cast<float>(sums.word[part]);
        add_scaled(offsets[t][i], Decoder::kParts == 1 ? sum + bit_cast<float>(sums.word[1]) : sum, group.offset);
      }
    });
  }

  TileReaders<Decoder, kRowTiles> rows_;
  Decoder chunks_[kRowTiles][4];
  uint32_t blocks_[kRowTiles];
};

}  // namespace vllm_rocm
