// The main loop on dot2 or FMA. It serves archs without a matrix unit, and the fewest tokens on the rest.
//
//           k ->  | iteration 0: wave 0                           | iteration 1: wave 1 ...
//                 | step 0                | step 1                |
//   Rows of W     | lane 0 | lane 1 | ... | lane 0 | lane 1 | ... |       one load a lane
//   Tokens of X   |        the same k     |                       |
//
// A lane keeps Tokens x Rows sums, and the wave reduces them once, at the end.
#pragma once

#include "gemm/launch.h"
#include "gemm/skinny/pipeline.h"
#include "platform/packed.h"
#include "platform/wave.h"

namespace vllm_rocm {

template <class G, class Config, class Prologue>
class DotLoop {
  using T = typename Config::Activation;
  static constexpr int kTokens = Config::kTokens;
  static constexpr int kRows = Config::kRows;
  static constexpr int kDepth = pipeline_depth(Config::kTile, G::kSimd);
  static constexpr int kStepBytes = 16 * G::kWave;

  struct Step {
    Bytes16 w[kRows];
    Bytes16 x[kTokens];  // Unless X is in LDS. It is then read at `x_offset` when it is used.
    uint32_t x_offset;
  };

 public:
  template <class Scheduler>
  DEVICE DotLoop(const GemmArgs& args, const Scheduler& scheduler, const Prologue& prologue)
      : row_bytes_(static_cast<uint32_t>(args.k) * sizeof(T)) {
    UNROLL
    for (int r = 0; r < kRows; ++r) {
      w_[r] = scheduler.weight_row(r, Config::kPinsAddresses);
    }
    UNROLL
    for (int t = 0; t < kTokens; ++t) {
      x_[t] = prologue.row(scheduler.token(t), Config::kPinsAddresses);
    }
  }

  template <class Scheduler, class Sums>
  DEVICE void run(const Scheduler& scheduler, const Prologue& prologue, const Sums& team_sums) {
    pipeline<kDepth>(
        scheduler.iterations(row_bytes_, kDepth * kStepBytes), prologue,
        [&](int i, int d, bool is_tail) INLINE_LAMBDA { return fetch(scheduler.k_iteration(i), d, is_tail); },
        [&](const Step& step) INLINE_LAMBDA { consume(step); });
    for_each_sum([&](int t, int r) INLINE_LAMBDA { sums_[t][r] = sum_over_lanes<G>(sums_[t][r]); });
    if (lane_index<G>() == 0) {
      for_each_sum([&](int t, int r) INLINE_LAMBDA { team_sums.put(t, r, sums_[t][r]); });
    }
  }

 private:
  // Past the end of a row, a lane's step is all zeros.
  DEVICE Step fetch(uint32_t iteration, int d, bool is_tail) const {
    const uint32_t offset = iteration * (kDepth * kStepBytes) + 16 * lane_index<G>();
    const int immediate = d * kStepBytes;
    Step step{};
    if (is_tail && offset + immediate >= row_bytes_) {
      return step;
    }
    UNROLL
    for (int r = 0; r < kRows; ++r) {
      step.w[r] = w_[r].template vector<true>(offset, immediate);
    }
    if constexpr (Prologue::kIsInLds) {
      step.x_offset = offset + immediate;
    } else {
      load_x(step, offset, immediate);
    }
    return step;
  }

  DEVICE void load_x(Step& step, uint32_t offset, int immediate) const {
    UNROLL
    for (int t = 0; t < kTokens; ++t) {
      step.x[t] = x_[t].vector(offset, immediate);
    }
  }

  DEVICE void consume(Step step) {
    if constexpr (Prologue::kIsInLds) {
      load_x(step, step.x_offset, 0);
    }
    add_products<T>(sums_, step.w, step.x);
  }

  template <class F>
  static DEVICE void for_each_sum(F f) {
    unrolled<kTokens, kRows>(f);
  }

  const uint32_t row_bytes_;
  DenseRow w_[kRows];
  typename Prologue::Row x_[kTokens];
  float sums_[kTokens][kRows] = {};
};

}  // namespace vllm_rocm
