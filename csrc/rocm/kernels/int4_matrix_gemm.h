// Y = X W^T with int4 weights, on the matrix tile. The work is split as in matrix_gemm.h.
//
//   one step of one row   | lane group 0 | group 1 | group 2 | group 3 |      one load of N words each
//
// A matrix instruction sums over all the lane groups, and a scale can only be applied to what it has summed. So:
//
//   int4_matrix_gemm     the whole step is the K tile, and lies within one group. Small groups get narrow loads.
//   int4_column_gemm     for up to 4 tokens. Each lane group has columns of its own, in which X is zero but for that
//                        group's k. A lane's load is then the K tile, and groups of 32 keep their 16-byte loads.
//   int4_exchange_gemm   a lane's load is the K tile too. The four lane groups trade words, so that each load is
//                        spread over all of them and fills one matrix tile.
#pragma once

#include "kernels/int4_unpack.h"
#include "kernels/matrix_gemm.h"

namespace vllm_rocm {

template <class T, int Tokens, int TileRows, int Depth, int N, GemmKernel Kernel>
struct Int4OnMatrix {
  using Args = GemmArgs;
  static constexpr GemmTile kTile{Kernel, Tokens, TileRows, Depth, N};
  static constexpr int kMaxThreads = gemm_launch_bound(kTile);
  static constexpr bool kUsesMatrix = true;
  template <class G>
  static constexpr bool kRunsOn = tile_runs_on(kTile, G::kMatrix);

  static constexpr bool kOwnColumns = Kernel == GemmKernel::kInt4Columns;
  static constexpr bool kExchanges = Kernel == GemmKernel::kInt4Exchange;
  static constexpr int kKTiles = kExchanges ? 4 : 1;  // In one step, each summed and scaled alone.
  static constexpr int kRowTiles = TileRows / 16, kTokenTiles = (Tokens + 15) / 16;

  // X takes four times the registers of the weights that it meets, so a wide X is fetched only when it is used.
  static constexpr bool kPrefetchesX = Tokens * N <= 32;

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    using Tile = MatrixTile<G>;
    using Operand = typename Tile::Operand;
    using Acc = typename Tile::Acc;
    constexpr int kColumns = kOwnColumns ? 4 * Tokens : Tokens;
    constexpr int kXRows = Tile::template kLiveRows<kColumns>;
    constexpr int kCols = kOwnColumns ? Tokens : Tile::template kLiveCols<kColumns>;
    constexpr int kOperands = N / Tile::kRuns, kStep = 8 * N * Tile::kGroups, kDepth = depth_on(kTile, G::kMatrix);
    struct Step {
      Words<N> w[kRowTiles][Tile::kRows];
      Int4Group group[kRowTiles][Tile::kRows];
      Operand x[kOperands][kTokenTiles];
      size_t x_run;         // Where this lane is in its rows of X, in 16 bytes.
      uint32_t scale_mask;  // Zero past their end.
    };

    const GemmShare<G, Tokens, TileRows, kMaxThreads> share(args, block);
    const char *w[kRowTiles][Tile::kRows], *x[kTokenTiles][Tile::kRows];
    Int4Row rows[kRowTiles][Tile::kRows];
    each_row<Tile>([&](int i, int r) INLINE_LAMBDA {
      w[i][r] = share.w_row(16 * i + Tile::row(r));
      rows[i][r] = Int4Row(args.groups, share.row(16 * i + Tile::row(r)), share.kSettles);
    });
    UNROLL
    for (int j = 0; j < kTokenTiles; ++j) {
      UNROLL
      for (int r = 0; r < kXRows; ++r)
        x[j][r] = share.x_row(kOwnColumns ? Tile::col_slot(Tile::row(r)) : 16 * j + Tile::row(r));
    }
    const uint32_t x_mask = !kOwnColumns || Tile::col_group(Tile::row(0)) == Tile::group() ? ~0u : 0u;

    const auto fetch_x = [&](size_t first_run, int operand, int j) INLINE_LAMBDA {
      Operand out{};
      UNROLL
      for (int r = 0; r < kXRows; ++r) {
        UNROLL
        for (int run = 0; run < Tile::kRuns; ++run)
          out.run[r][run] = load<Bytes16>(x[j][r] + 16 * first_run + 16 * (kKTiles * operand * Tile::kRuns + run));
      }
      return out;
    };

    // Every lane must reach the matrix instructions, so one past the row's end rereads its start, with a scale of zero.
    const auto fetch = [&](int round, int d, bool checked) INLINE_LAMBDA {
      Step step;
      const uint32_t first = share.round(round) * (kDepth * kStep / 8) + N * Tile::group(),
                     word = first + d * kStep / 8;
      const bool past_end = checked && (kOwnColumns || d > 0) && word >= static_cast<uint32_t>(args.k) / 8;
      const size_t w_word = past_end ? 0 : size_t{first} + d * kStep / 8;
      step.x_run = kExchanges && !past_end ? size_t{first - (N - 1) * Tile::group()} + d * kStep / 8 : w_word;
      step.scale_mask = past_end ? 0 : ~0u;
      const uint32_t group = (past_end ? 0 : word) >> args.groups.words_log2;
      each_row<Tile>([&](int i, int r) INLINE_LAMBDA { step.w[i][r] = load_int4<N, false>(w[i][r] + 4 * w_word); });
      each_row<Tile>([&](int i, int r) INLINE_LAMBDA { step.group[i][r] = rows[i][r].fetch(group); });
      if constexpr (kPrefetchesX) {
        UNROLL
        for (int operand = 0; operand < kOperands; ++operand) {
          UNROLL
          for (int j = 0; j < kTokenTiles; ++j) step.x[operand][j] = fetch_x(step.x_run, operand, j);
        }
      }
      return step;
    };

    TileSums<G, Tokens, TileRows> sums;
    const auto add_k_tile = [&](const Step& step, int first_operand, auto zero_of, auto scale_of) INLINE_LAMBDA {
      Int4Unpacker<T> unpack[kRowTiles][Tile::kRows];
      each_row<Tile>([&](int i, int r) INLINE_LAMBDA { unpack[i][r].zero = zero_of(i, r); });
      Acc products[kRowTiles][kTokenTiles] = {}, x_sums[kTokenTiles] = {};
      UNROLL
      for (int operand = first_operand; operand < first_operand + kOperands / kKTiles; ++operand) {
        Operand weights[kRowTiles];
        each_row<Tile>([&](int i, int r) INLINE_LAMBDA {
          UNROLL
          for (int run = 0; run < Tile::kRuns; ++run)
            weights[i].run[r][run] = unpack[i][r](step.w[i][r].word[operand * Tile::kRuns + run]);
        });
        UNROLL
        for (int j = 0; j < kTokenTiles; ++j) {
          const Operand tokens = Tile::map(kPrefetchesX ? step.x[operand][j] : fetch_x(step.x_run, operand, j),
                                           [&](uint32_t word) INLINE_LAMBDA { return word & x_mask; });
          UNROLL
          for (int i = 0; i < kRowTiles; ++i)
            Tile::template multiply_add<T, kColumns>(products[i][j], weights[i], tokens);
          if constexpr (Int4Unpacker<T>::kLeavesOffset) {
            const Operand ones = Tile::map(tokens, [](uint32_t) INLINE_LAMBDA { return kBf16Ones; });
            Tile::template multiply_add<T, kColumns>(x_sums[j], ones, tokens);
          }
        }
      }
      each_row<Tile>([&](int i, int r) INLINE_LAMBDA {
        const float scale = scale_of(i, r);
        UNROLL
        for (int j = 0; j < kTokenTiles; ++j) {
          UNROLL
          for (int c = 0; c < kCols; ++c) {
            sums.acc[i][j].at[r][c] += scale * unpack[i][r].corrected(products[i][j].at[r][c], x_sums[j].at[0][c]);
          }
        }
      });
    };

    const auto use = [&](const Step& step) INLINE_LAMBDA {
      const auto zero_of = [&](int i, int r) INLINE_LAMBDA { return rows[i][r].zero(args.groups, step.group[i][r]); };
      const auto scale_of = [&](int i, int r) INLINE_LAMBDA {
        return widen_half(step.group[i][r].scale & step.scale_mask, args.groups.scale_dtype);
      };
      if constexpr (kExchanges) {
        Step traded = step;
        uint32_t mine[kRowTiles][Tile::kRows], theirs[kRowTiles][Tile::kRows];
        each_row<Tile>([&](int i, int r) INLINE_LAMBDA {
          traded.w[i][r] = Tile::transpose_groups(step.w[i][r]);
          // A 16-bit scale leaves the low bits of its float free, so the zero point travels there.
          mine[i][r] = bit_cast<uint32_t>(scale_of(i, r)) | zero_of(i, r);
        });
        UNROLL
        for (int owner = 0; owner < kKTiles; ++owner) {
          each_row<Tile>([&](int i, int r) INLINE_LAMBDA { theirs[i][r] = Tile::from_group(mine[i][r], owner); });
          add_k_tile(
              traded, owner, [&](int i, int r) INLINE_LAMBDA { return theirs[i][r] & 15; },
              [&](int i, int r) INLINE_LAMBDA { return bit_cast<float>(theirs[i][r] & ~15u); });
        }
      } else {
        add_k_tile(step, 0, zero_of, scale_of);
      }
    };
    pipeline<kDepth>(share.my_rounds(args.k, kDepth * kStep), fetch, use);

    if constexpr (kOwnColumns) {
      each_row<Tile>([&](int i, int r) INLINE_LAMBDA {
        UNROLL
        for (int t = 0; t < Tokens; ++t) {
          const float sum = Tile::row_sum(sums.acc[i][0].at[r][t]);
          if (Tile::group() == 0) share.put(t, 16 * i + Tile::row(r), sum);
        }
      });
      share.finish();
    } else {
      sums.finish(share);
    }
  }

  // Calls f(row tile, row within the lane) for each row of W that this lane holds.
  template <class Tile, class F>
  static DEVICE void each_row(F f) {
    UNROLL
    for (int i = 0; i < kRowTiles; ++i) {
      UNROLL
      for (int r = 0; r < Tile::kRows; ++r) f(i, r);
    }
  }
};

template <class T, int Tokens, int TileRows, int Depth, int N>
struct int4_matrix_gemm : Int4OnMatrix<T, Tokens, TileRows, Depth, N, GemmKernel::kInt4Matrix> {};

template <class T, int Tokens, int TileRows, int Depth, int N>
struct int4_column_gemm : Int4OnMatrix<T, Tokens, TileRows, Depth, N, GemmKernel::kInt4Columns> {};

template <class T, int Tokens, int TileRows, int Depth, int N>
struct int4_exchange_gemm : Int4OnMatrix<T, Tokens, TileRows, Depth, N, GemmKernel::kInt4Exchange> {};

}  // namespace vllm_rocm
