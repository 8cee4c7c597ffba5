// A GEMM's epilogue turns sums into Y. The waves of a team leave their sums in LDS, where any thread can total any
// element of the tile, so an epilogue may combine several rows, as a gated activation does.
#pragma once

#include "gemm/launch.h"
#include "platform/memory.h"
#include "platform/wave.h"

namespace vllm_rocm {

// One Tokens x Rows tile of fp32 sums for each wave, in LDS.
template <class G, int Tokens, int Rows, int MaxThreads>
class TeamSums {
 public:
  DEVICE explicit TeamSums(const GemmChoice& choice)
      : choice_(choice), own_(lds<float>() + wave_index<G>() * kWaveFloats) {}

  // A matrix tile has 16 columns even when there are fewer tokens.
  DEVICE void put(int t, int r, float sum) const {
    if (Tokens >= 16 || t < Tokens) {
      own_[t * kPitch + r] = sum;
    }
  }

  // Adds the team's waves in a fixed order. A barrier must separate this from put().
  DEVICE float total(int t, int r) const {
    const float* first = lds<float>() + (wave_index<G>() & -waves()) * kWaveFloats + t * kPitch + r;
    return add_waves<1>(first[0], first);
  }

  // Calls f(t, r) once for each element of the tile, spread over the team's threads.
  template <class F>
  DEVICE void for_each(F f) const {
    const int threads = waves() * G::kWave;
    NO_UNROLL
    for (unsigned i = thread_index() & (threads - 1); i < Tokens * Rows; i += threads) {
      f(i / Rows, i % Rows);
    }
  }

 private:
  static constexpr int kPitch = partial_pitch(Rows);
  static constexpr int kWaveFloats = Tokens * kPitch;

  DEVICE int waves() const { return 1 << choice_.k_waves_log2; }

  // Adds waves `Done` and up. Their count is a power of two, so one test serves each doubling.
  template <int Done>
  DEVICE float add_waves(float sum, const float* first) const {
    if constexpr (Done < MaxThreads / G::kWave) {
      if (Done >= waves()) {
        return sum;
      }
      UNROLL
      for (int wave = Done; wave < 2 * Done; ++wave) {
        sum += first[wave * kWaveFloats];
      }
      return add_waves<2 * Done>(sum, first);
    } else {
      return sum;
    }
  }

  const GemmChoice& choice_;
  float* own_;
};

// Scales a finished sum, adds the bias and stores it. This is the only place where a GEMM rounds.
DEVICE void store_result(const EpilogueArgs& out, int token, int row, float sum) {
  if (out.scale_a) {
    sum = sum * *out.scale_a * *out.scale_b;
  }
  const Bias& bias = out.bias;
  if (bias.data) {
    const unsigned bias_row = bias.rows == 1 ? 0 : static_cast<unsigned>(token) % bias.rows;
    const unsigned bias_col = row < bias.cols ? row : static_cast<unsigned>(row) % bias.cols;
    sum += widen_half(bias.data[bias_row * bias.row_stride + bias_col * bias.col_stride], out.dtype);
  }
  out.y[token * out.y_stride + row] = narrow_half(sum, out.dtype);
}

// Under split-K it stores the sums as they are, and reduce_split_k finishes them.
template <class Scheduler, class Sums>
DEVICE void run_epilogue(const EpilogueArgs& out, const Scheduler& scheduler, const Sums& sums) {
  sums.for_each([&](int t, int r) INLINE_LAMBDA {
    const int token = scheduler.first_token() + t;
    const int row = scheduler.first_row() + r;
    if (token >= out.n || row >= out.m) {
      return;
    }
    const float sum = sums.total(t, r);
    if (out.partials) {
      out.partials[(int64_t{scheduler.split()} * out.n + token) * out.m + row] = sum;
    } else {
      store_result(out, token, row, sum);
    }
  });
}

// The second kernel of split-K. A thread adds the partial sums of one element of Y, in order.
struct reduce_split_k {
  struct Args {
    EpilogueArgs out;
    int splits;
  };
  static constexpr int kMaxThreads = kReduceSplitKThreads;
  static constexpr bool kUsesMatrix = false;

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    const EpilogueArgs& out = args.out;
    const int token = block.split;
    const int row = static_cast<int>(block.index) * kReduceSplitKThreads + thread_index();
    if (row >= out.m) {
      return;
    }
    float sum = 0.0f;
    for (int64_t split = 0; split < args.splits; ++split) {
      sum += out.partials[(split * out.n + token) * out.m + row];
    }
    store_result(out, token, row, sum);
  }
};

}  // namespace vllm_rocm
