// An iteration of the block GEMM on dot2, for every quantized format and group size.
//
//           k ->  | step 0         | step 1          | ...
//   row tile      | lanes 0 to 15  | lanes 16 to 31  |            a lane has one row of a step
//
// The products are in fp16 whatever the dtype of X, since not every arch has dot2 for bf16. A lane sums those under one
// scale by themselves, and the scale multiplies that sum in fp32.
#pragma once

#include "gemm/block/scheduler.h"
#include "gemm/block/x_staged.h"
#include "gemm/formats/row_major.h"
#include "platform/packed.h"

namespace vllm_rocm {

template <class G, class Format, class Config>
class BlockDotLoop {
  static constexpr int kTokens = Config::kTile.tokens;
  static constexpr int kRowTiles = Config::kTile.rows / kTileRows;
  static constexpr int kGroupVectors = Config::kTile.span / kVectorColumns;
  using Step = Fetched<Format, 4, 1, Config::kTile.span>;

 public:
  static constexpr int kDepth = G::kWave / kTileRows;
  using X = XStaged<G, kTokens, typename Step::Codes>;

  // Points the lane at its rows of W, before the first fetch.
  DEVICE void aim(const BlockArgs& args, const RowRange& range, const X&) {
    UNROLL
    for (int i = 0; i < kRowTiles; ++i) {
      rows_[i] = {range.tile<kRowTiles>(args, i), {row()}};
    }
  }

  // Past the last step a lane repeats it, and X is zero.
  DEVICE void fetch(const BlockArgs& args, uint32_t iteration, bool is_tail) {
    const uint32_t step = iteration * kDepth + own_step();
    const Chunks chunks{4 * (is_tail ? min_of(step, (args.vectors - 1) / kStepVectors) : step), 0, is_tail};
    UNROLL
    for (int i = 0; i < kRowTiles; ++i) {
      steps_[i].groups.read(rows_[i], args.groups, chunks);
      steps_[i].codes.read(rows_[i], chunks, 0);
    }
  }

  DEVICE void multiply(const GroupTables& tables, const X& x, bool) {
    UNROLL
    for (int first = 0; first < kStepVectors; first += kGroupVectors) {
      typename Format::Decoder decoders[kRowTiles];
      UNROLL
      for (int i = 0; i < kRowTiles; ++i) {
        decoders[i] = steps_[i].decoder(rows_[i], tables, first / 4, first % 4);
      }
      float products[kTokens][kRowTiles] = {};
      UNROLL
      for (int vector = first; vector < first + kGroupVectors; ++vector) {
        add_vector(products, decoders, x, vector);
      }
      unrolled<kTokens, kRowTiles>([&](int t, int i) INLINE_LAMBDA {
        sums_[t][i] = fused_multiply_add(products[t][i], x.factor(own_step(), t) * decoders[i].scale, sums_[t][i]);
        anchor(sums_[t][i]);
      });
    }
  }

  // Calls f(part, token, row, sum). Each step's lanes have a part of a sum.
  template <class F>
  DEVICE void for_each_sum(F f) const {
    unrolled<kTokens, kRowTiles>([&](int t, int i) INLINE_LAMBDA { f(own_step(), t, 16 * i + row(), sums_[t][i]); });
  }

 private:
  static DEVICE uint32_t row() { return lane_index<G>() & (kTileRows - 1); }
  static DEVICE uint32_t own_step() { return lane_index<G>() / kTileRows; }

  DEVICE void add_vector(float (&products)[kTokens][kRowTiles], const typename Format::Decoder (&decoders)[kRowTiles],
                         const X& x, int vector) const {
    Bytes16 tokens[kTokens];
    UNROLL
    for (int t = 0; t < kTokens; ++t) {
      tokens[t] = x.vector(own_step(), t, vector);
    }
    Bytes16 w[kRowTiles];
    UNROLL
    for (int i = 0; i < kRowTiles; ++i) {
      w[i] = decoders[i].template vector<f16>(steps_[i].codes.at(vector / 4, vector % 4));
    }
    add_products<f16>(products, w, tokens);
    // Decoding all the vectors, or reading all of X, at once would spill.
    if (kTokens > 1 || vector % 2) {
      unrolled<kTokens, kRowTiles>([&](int t, int i) INLINE_LAMBDA { anchor(products[t][i]); });
      scheduling_barrier();
    }
  }

  RowOf<Format> rows_[kRowTiles];
  Step steps_[kRowTiles];
  float sums_[kTokens][kRowTiles] = {};
};

}  // namespace vllm_rocm
