// Y = X W^T on dot2 or FMA: for archs without a matrix unit, and for the fewest tokens on the rest.
//
//             k ->  | round 0: wave 0                               | round 1: wave 1 ...
//                   | step 0                | step 1                |
//   TileRows of W   | lane 0 | lane 1 | ... | lane 0 | lane 1 | ... |       16 bytes a lane
//   Tokens of X     |        the same k     |                       |
//
// A lane keeps Tokens x TileRows sums. Lanes meet once, at the end, and then waves meet in LDS.
#pragma once

#include "kernels/gemm_share.h"
#include "kernels/pipeline.h"
#include "platform/packed.h"

namespace vllm_rocm {

// Word by word, so that where elements must be widened first, only a few wide values are live at once.
template <class T, int Tokens, int TileRows, int N>
DEVICE void add_products(float (&sums)[Tokens][TileRows], const Words<N> (&w)[TileRows], const Words<N> (&x)[Tokens]) {
  UNROLL
  for (int i = 0; i < N; ++i) {
    UNROLL
    for (int t = 0; t < Tokens; ++t) {
      UNROLL
      for (int r = 0; r < TileRows; ++r) sums[t][r] = dot_word<T>(w[r].word[i], x[t].word[i], sums[t][r]);
    }
  }
}

template <class G, class Share, int Tokens, int TileRows>
DEVICE void finish_lane_sums(const Share& share, float (&sums)[Tokens][TileRows]) {
  UNROLL
  for (int t = 0; t < Tokens; ++t) {
    UNROLL
    for (int r = 0; r < TileRows; ++r) sums[t][r] = sum_over_lanes<G>(sums[t][r]);
  }
  if (lane_index<G>() == 0) {
    UNROLL
    for (int t = 0; t < Tokens; ++t) {
      UNROLL
      for (int r = 0; r < TileRows; ++r) share.put(t, r, sums[t][r]);
    }
  }
  share.finish();
}

template <class T, int Tokens, int TileRows, int Depth>
struct dot_gemm {
  using Args = GemmArgs;
  static constexpr int kMaxThreads = gemm_launch_bound({GemmKernel::kDot, Tokens, TileRows, Depth});
  static constexpr bool kUsesMatrix = false;

  struct Step {
    Bytes16 w[TileRows], x[Tokens];
  };

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    const GemmShare<G, Tokens, TileRows, kMaxThreads> share(args, block);
    const char *w[TileRows], *x[Tokens];
    UNROLL
    for (int r = 0; r < TileRows; ++r) w[r] = share.w_row(r);
    UNROLL
    for (int t = 0; t < Tokens; ++t) x[t] = share.x_row(t);

    constexpr int kStepBytes = 16 * G::kWave;
    const uint32_t row_bytes = args.k * sizeof(T);
    float sums[Tokens][TileRows] = {};
    pipeline<Depth>(
        share.my_rounds(row_bytes, Depth * kStepBytes),
        [&](int round, int d, bool checked) INLINE_LAMBDA {
          const uint32_t offset = share.round(round) * (Depth * kStepBytes) + 16 * lane_index<G>();
          Step step{};
          if (checked && offset + d * kStepBytes >= row_bytes) return step;
          UNROLL
          for (int r = 0; r < TileRows; ++r) step.w[r] = load_streaming<true>(w[r] + offset + d * kStepBytes);
          UNROLL
          for (int t = 0; t < Tokens; ++t) step.x[t] = load<Bytes16>(x[t] + offset + d * kStepBytes);
          return step;
        },
        [&](const Step& step) INLINE_LAMBDA { add_products<T>(sums, step.w, step.x); });
    finish_lane_sums<G>(share, sums);
  }
};

}  // namespace vllm_rocm
