// An RMS norm that reads each row twice, N elements a lane at a time: 16 bytes' worth for rows too wide for registers,
// and one for odd widths and misaligned starts. A lane reads the same elements both times, so it may work in place.
#pragma once

#include "norm/row.h"

namespace vllm_rocm {

template <class T, class W, class Mode, int N>
struct norm_in_blocks {
  using Args = NormArgs;
  static constexpr int kMaxThreads = kNormMaxThreads;
  static constexpr bool kUsesMatrix = false;

  static constexpr bool kAdds = std::is_same_v<Mode, add>;
  static constexpr int kDepth = 4;  // Loads in flight.
  using Loaded = Elements<T, N>;

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    NormRow<G> row(args, block);
    NO_UNROLL
    do {
      const auto [in, out, other_row] = row.starts();
      const int width = row.width();
      const int stride = row.lanes() * N;

      float squares = 0.0f;
      NO_UNROLL
      for (int first = row.lane() * N; first < width; first += kDepth * stride) {
        Loaded x[kDepth] = {};
        Loaded other[kDepth] = {};
        UNROLL
        for (int d = 0; d < kDepth; ++d) {
          const int at = first + d * stride;
          if (at >= width) {
            continue;
          }
          x[d] = Loaded::read(in, at);
          if constexpr (kAdds) {
            other[d] = Loaded::read(other_row, at);
          }
        }
        float block_squares = 0.0f;  // Two levels keep the error small in a very wide row.
        UNROLL
        for (int d = 0; d < kDepth; ++d) {
          const int at = first + d * stride;
          if constexpr (kAdds) {
            x[d] = rounded_sum(x[d], other[d]);
            if (at < width) {
              x[d].write(other_row, at);
            }
          }
          block_squares += sum_of_squares(x[d]);
        }
        squares += block_squares;
      }
      const float rstd = row.rstd(squares);

      NO_UNROLL
      for (int first = row.lane() * N; first < width; first += kDepth * stride) {
        Loaded x[kDepth] = {};
        Loaded gate[kDepth] = {};
        Elements<W, N> weight[kDepth] = {};
        UNROLL
        for (int d = 0; d < kDepth; ++d) {
          const int at = first + d * stride;
          if (at >= width) {
            continue;
          }
          x[d] = Loaded::read(kAdds ? other_row : in, at);
          if constexpr (std::is_same_v<Mode, gated>) {
            gate[d] = Loaded::read(other_row, at);
          }
          weight[d] = read_weight<W, N>(args, at);
        }
        UNROLL
        for (int d = 0; d < kDepth; ++d) {
          const int at = first + d * stride;
          if (at < width) {
            normalised<Mode>(args, x[d], rstd, weight[d], gate[d]).write(out, at);
          }
        }
      }
      row.store_rstd(rstd);
    } while (row.advance());
  }
};

}  // namespace vllm_rocm
