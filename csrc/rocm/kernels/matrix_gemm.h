// Y = X W^T on the matrix tile.
//
//             k ->  | round 0: wave 0 | round 1: wave 1 | ...       a round is Depth steps of 32
//   TileRows of W   |  16 x 32 tiles, from memory straight into operands, with no trip through LDS
//   Tokens of X     |  the same, from the cache
//
// A wave keeps Tokens x TileRows sums, and waves meet in LDS.
#pragma once

#include "kernels/gemm_share.h"
#include "kernels/pipeline.h"
#include "platform/mma.h"

namespace vllm_rocm {

// A wave's sums as matrix tiles.
template <class G, int Tokens, int TileRows>
struct TileSums {
  using Tile = MatrixTile<G>;
  static constexpr int kRowTiles = TileRows / 16, kTokenTiles = (Tokens + 15) / 16;

  typename Tile::Acc acc[kRowTiles][kTokenTiles] = {};

  template <class Share>
  DEVICE void finish(const Share& share) const {
    UNROLL
    for (int j = 0; j < kTokenTiles; ++j) {
      UNROLL
      for (int c = 0; c < Tile::template kLiveCols<Tokens>; ++c) {
        const int token = 16 * j + Tile::col(c);
        UNROLL
        for (int i = 0; i < kRowTiles; ++i) {
          UNROLL
          for (int r = 0; r < Tile::kRows; ++r) share.put(token, 16 * i + Tile::row(r), acc[i][j].at[r][c]);
        }
      }
    }
    share.finish();
  }
};

template <class T, int Tokens, int TileRows, int Depth>
struct matrix_gemm {
  using Args = GemmArgs;
  static constexpr GemmTile kTile{GemmKernel::kMatrix, Tokens, TileRows, Depth};
  static constexpr int kMaxThreads = gemm_launch_bound(kTile);
  static constexpr bool kUsesMatrix = true;

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    using Tile = MatrixTile<G>;
    using Sums = TileSums<G, Tokens, TileRows>;
    constexpr int kRowTiles = Sums::kRowTiles, kTokenTiles = Sums::kTokenTiles;
    constexpr int kTokenRows = Tile::template kLiveRows<Tokens>;
    struct Step {
      typename Tile::Operand w[kRowTiles], x[kTokenTiles];
    };

    const GemmShare<G, Tokens, TileRows, kMaxThreads> share(args, block);
    const char *w[kRowTiles][Tile::kRows], *x[kTokenTiles][Tile::kRows];
    UNROLL
    for (int r = 0; r < Tile::kRows; ++r) {
      UNROLL
      for (int i = 0; i < kRowTiles; ++i) w[i][r] = share.w_row(16 * i + Tile::row(r));
      UNROLL
      for (int j = 0; j < kTokenTiles; ++j) x[j][r] = share.x_row(16 * j + Tile::row(r));
    }

    constexpr int kDepth = depth_on(kTile, G::kMatrix), kStepBytes = Tile::kDepth * sizeof(T);
    const uint32_t row_bytes = args.k * sizeof(T);
    const auto fetch = [&](int round, int d, bool checked) INLINE_LAMBDA {
      const uint32_t start = share.round(round) * (kDepth * kStepBytes) + 16 * Tile::group();
      Step step{};
      UNROLL
      for (int run = 0; run < Tile::kRuns; ++run) {
        const int offset = d * kStepBytes + run * 16 * Tile::kGroups;
        if (checked && start + offset >= row_bytes) continue;
        UNROLL
        for (int i = 0; i < kRowTiles; ++i) {
          UNROLL
          for (int r = 0; r < Tile::kRows; ++r) step.w[i].run[r][run] = load_streaming<false>(w[i][r] + start + offset);
        }
        UNROLL
        for (int j = 0; j < kTokenTiles; ++j) {
          UNROLL
          for (int r = 0; r < kTokenRows; ++r) step.x[j].run[r][run] = load<Bytes16>(x[j][r] + start + offset);
        }
      }
      return step;
    };
    Sums sums;
    const auto use = [&](const Step& step) INLINE_LAMBDA {
      UNROLL
      for (int i = 0; i < kRowTiles; ++i) {
        UNROLL
        for (int j = 0; j < kTokenTiles; ++j)
          Tile::template multiply_add<T, Tokens>(sums.acc[i][j], step.w[i], step.x[j]);
      }
    };

    pipeline<kDepth>(share.my_rounds(row_bytes, kDepth * kStepBytes), fetch, use);
    sums.finish(share);
  }
};

}  // namespace vllm_rocm
