// A GEMM's scheduler gives each wave its tile of Y and its part of k.
//
//   workgroup   | team 0                      | team 1 ...        a team computes one Tokens x Rows tile
//   team        | wave 0 | wave 1 | ...       |
//   k           | iteration 0: wave 0 | iteration 1: wave 1 | ... | then the next split's waves | wave 0 again ...
#pragma once

#include "gemm/launch.h"
#include "platform/wave.h"

namespace vllm_rocm {

// Every token meets every row of W.
template <class G, int Tokens, int Rows>
class DenseScheduler {
 public:
  DEVICE DenseScheduler(const GemmArgs& args, Block block) : args_(args), split_(block.split) {
    const GemmChoice& choice = args.choice;
    const int wave = wave_index<G>();
    // Neighbouring teams take the same rows for other tokens, so that W is still in the cache.
    const uint32_t team = (block.index << choice.teams_log2) + (wave >> choice.k_waves_log2);
    first_token_ = (team & ((1 << args.token_tiles_log2) - 1)) * Tokens;
    first_row_ = (team >> args.token_tiles_log2) * Rows;
    first_iteration_ = (block.split << choice.k_waves_log2) + (wave & ((1 << choice.k_waves_log2) - 1));
    iteration_stride_log2_ = choice.k_waves_log2 + choice.splits_log2;
  }

  DEVICE int first_token() const { return first_token_; }
  DEVICE int first_row() const { return first_row_; }
  DEVICE int split() const { return split_; }

  // Past the edge of Y a tile repeats the last row or token. That costs less than a branch around each load.
  DEVICE uint32_t row(int r) const { return min_of(first_row_ + r, args_.out.m - 1); }
  DEVICE uint32_t token(int t) const { return min_of(first_token_ + t, args_.out.n - 1); }

  // Where along k this wave's iteration i is. Waves take turns, so that together they read adjacent bytes.
  DEVICE uint32_t k_iteration(int i) const { return first_iteration_ + (i << iteration_stride_log2_); }

  // This wave's iterations. The two lengths may be in any one unit.
  DEVICE int iterations(uint32_t row_length, uint32_t iteration_length) const {
    const int in_row = static_cast<int>((row_length + iteration_length - 1) / iteration_length);
    const int last = first_token_ < args_.out.n ? in_row - 1 : -1;
    return ((last - first_iteration_) >> iteration_stride_log2_) + 1;
  }

 private:
  const GemmArgs& args_;
  int split_;
  int first_token_;
  int first_row_;
  int first_iteration_;
  int iteration_stride_log2_;
};

}  // namespace vllm_rocm
