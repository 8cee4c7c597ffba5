// An iteration of the block GEMM on dot2, for every quantized format and group size.
//
//           k ->  | step 0         | step 1          | ...
//   row tile      | lanes 0 to 15  | lanes 16 to 31  |            a lane has one row of a step
//
// The products are in fp16 whatever the dtype of X, since not every arch has dot2 for bf16. A lane sums those under one
// scale by themselves, and the scale multiplies that sum in fp32.
#pragma once

#include "gemm/block/scheduler.h"
#include "gemm/block/sums.h"
#include "gemm/block/x_staged.h"
#include "gemm/formats/row_major.h"

namespace vllm_rocm {

template <class G, class Format, class Config>
class BlockDotLoop {
  static constexpr int kTokens = Config::kTile.tokens;
  static constexpr int kRowTiles = Config::kTile.rows / kTileRows;
  static constexpr int kGroupVectors = Config::kTile.span / kVectorColumns;
  using Sums = DotSums<G, Config>;
  using Step = Fetched<Format, 4, 1, Config::kTile.span>;

 public:
  static constexpr int kDepth = G::kWave / kTileRows;
  using X = XStaged<G, kTokens, typename Step::Codes>;

  Sums sums;

  // Points the lane at its rows of W, before the first fetch.
  DEVICE void aim(const BlockArgs& args, const RowRange& range, const X&) {
    UNROLL
    for (int i = 0; i < kRowTiles; ++i) {
      rows_[i] = {range.tile<kRowTiles>(args, i), {Sums::row()}};
    }
  }

  // Past the last step a lane repeats it, and X is zero.
  DEVICE void fetch(const BlockArgs& args, uint32_t iteration, bool is_tail) {
    const uint32_t step = iteration * kDepth + Sums::own_step();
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
        const auto decode = [&](int i) INLINE_LAMBDA {
          return decoders[i].template vector<f16>(steps_[i].codes.at(vector / 4, vector % 4));
        };
        Sums::add_vector(products, x, vector, decode, kTokens > 1 || vector % 2);
      }
      unrolled<kTokens, kRowTiles>([&](int t, int i) INLINE_LAMBDA {
        add_scaled(sums.at[t][i], products[t][i], x.factor(Sums::own_step(), t) * decoders[i].scale);
      });
    }
  }

 private:
  RowOf<Format> rows_[kRowTiles];
  Step steps_[kRowTiles];
};

}  // namespace vllm_rocm
