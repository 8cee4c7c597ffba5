// Y = X W^T with int4 weights, on dot2 or FMA. The work is split as in dot_gemm.h.
//
// A lane's load of N words is its K tile: it lies within one group, is summed alone, and is then scaled.
#pragma once

#include "kernels/dot_gemm.h"
#include "kernels/int4_unpack.h"

namespace vllm_rocm {

template <class T, int Tokens, int TileRows, int Depth, int N>
struct int4_dot_gemm {
  using Args = GemmArgs;
  static constexpr int kMaxThreads = gemm_launch_bound({GemmKernel::kInt4Dot, Tokens, TileRows, Depth, N});
  static constexpr bool kUsesMatrix = false;

  struct Step {
    Words<N> w[TileRows];
    Int4Group group[TileRows];
    Bytes16 x[N][Tokens];
  };

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    const GemmShare<G, Tokens, TileRows, kMaxThreads> share(args, block);
    const char *w[TileRows], *x[Tokens];
    Int4Row rows[TileRows];
    UNROLL
    for (int r = 0; r < TileRows; ++r) w[r] = share.w_row(r), rows[r] = Int4Row(args.groups, share.row(r), false);
    UNROLL
    for (int t = 0; t < Tokens; ++t) x[t] = share.x_row(t);

    constexpr int kTile = 8 * N, kStep = kTile * G::kWave;
    const auto fetch = [&](int round, int d, bool checked) INLINE_LAMBDA {
      const uint32_t k = (share.round(round) * Depth + d) * kStep + kTile * lane_index<G>();
      Step step{};
      if (checked && k >= static_cast<uint32_t>(args.k)) return step;
      UNROLL
      for (int r = 0; r < TileRows; ++r) step.w[r] = load_int4<N, true>(w[r] + k / 2);
      UNROLL
      for (int r = 0; r < TileRows; ++r) step.group[r] = rows[r].fetch(k / 8 >> args.groups.words_log2);
      UNROLL
      for (int i = 0; i < N; ++i) {
        UNROLL
        for (int t = 0; t < Tokens; ++t) step.x[i][t] = load<Bytes16>(x[t] + 2 * k + 16 * i);
      }
      return step;
    };

    float sums[Tokens][TileRows] = {};
    const auto use = [&](const Step& step) INLINE_LAMBDA {
      Int4Unpacker<T> unpack[TileRows];
      UNROLL
      for (int r = 0; r < TileRows; ++r) unpack[r].zero = rows[r].zero(args.groups, step.group[r]);
      float products[Tokens][TileRows] = {}, x_sums[Tokens][1] = {};
      UNROLL
      for (int i = 0; i < N; ++i) {
        Bytes16 weights[TileRows];
        UNROLL
        for (int r = 0; r < TileRows; ++r) weights[r] = unpack[r](step.w[r].word[i]);
        add_products<T>(products, weights, step.x[i]);
        if constexpr (Int4Unpacker<T>::kLeavesOffset) {
          const Bytes16 ones[] = {{{kBf16Ones, kBf16Ones, kBf16Ones, kBf16Ones}}};
          add_products<T>(x_sums, ones, step.x[i]);
        }
        keep_order();
      }
      UNROLL
      for (int r = 0; r < TileRows; ++r) {
        const float scale = widen_half(step.group[r].scale, args.groups.scale_dtype);
        UNROLL
        for (int t = 0; t < Tokens; ++t) sums[t][r] += scale * unpack[r].corrected(products[t][r], x_sums[t][0]);
      }
    };
    pipeline<Depth>(share.my_rounds(args.k, Depth * kStep), fetch, use);
    finish_lane_sums<G>(share, sums);
  }
};

}  // namespace vllm_rocm
