// The main loop on dot2 or FMA. It serves archs without a matrix unit, and the fewest tokens on the rest.
//
//           k ->  | iteration 0: wave 0                           | iteration 1: wave 1 ...
//                 | step 0                | step 1                |
//   Rows of W     | lane 0 | lane 1 | ... | lane 0 | lane 1 | ... |       one load a lane
//   Tokens of X   |        the same k     |                       |
//
// A lane keeps Tokens x Rows sums, and the wave reduces them once, at the end. In a format with groups, a lane's load
// is its K tile: it lies within one group, is summed alone, and is then scaled.
#pragma once

#include "gemm/launch.h"
#include "gemm/skinny/pipeline.h"
#include "platform/packed.h"
#include "platform/wave.h"

namespace vllm_rocm {

template <class G, class Format, class Config, class Prologue>
class DotLoop {
  using T = typename Config::Activation;
  using Decoder = typename Format::Decoder;
  static constexpr int kTokens = Config::kTokens;
  static constexpr int kRows = Config::kRows;
  static constexpr int kDepth = pipeline_depth(Config::kTile, G::kSimd);
  static constexpr int kVectors = Format::kVectorsPerLoad;
  static constexpr int kLoadBytes = 4 * Format::kLoadWords;
  static constexpr int kStepBytes = kLoadBytes * G::kWave;
  static constexpr int kXBytesPerWByte = 16 * kVectors / kLoadBytes;
  static constexpr bool kHasGroups = Format::kTraits.has_groups;

  struct Step {
    Words<Format::kLoadWords> w[kRows];
    typename Format::Group groups[kRows];
    Bytes16 x[kVectors][kTokens];  // Unless X is in LDS. It is then read at `x_offset` when it is used.
    uint32_t x_offset;
  };

 public:
  template <class Scheduler>
  DEVICE DotLoop(const GemmArgs& args, const Scheduler& scheduler, const Prologue& prologue)
      : tables_(args.groups), row_bytes_(static_cast<uint32_t>(args.k) / Format::kWeightsPerWord * 4) {
    UNROLL
    for (int r = 0; r < kRows; ++r) {
      w_[r] = scheduler.template weight_row<Format>(r, Config::kPinsAddresses, false);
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
    const uint32_t offset = iteration * (kDepth * kStepBytes) + kLoadBytes * lane_index<G>();
    const int immediate = d * kStepBytes;
    Step step{};
    if (is_tail && offset + immediate >= row_bytes_) {
      return step;
    }
    UNROLL
    for (int r = 0; r < kRows; ++r) {
      step.w[r] = w_[r].template words<true>(offset, immediate);
    }
    UNROLL
    for (int r = 0; r < kRows; ++r) {
      step.groups[r] = w_[r].group(tables_, (offset + immediate) / 4);
    }
    if constexpr (Prologue::kIsInLds) {
      step.x_offset = kXBytesPerWByte * (offset + immediate);
    } else {
      UNROLL
      for (int v = 0; v < kVectors; ++v) {
        load_x(step, v, kXBytesPerWByte * offset, kXBytesPerWByte * immediate);
      }
    }
    return step;
  }

  DEVICE void load_x(Step& step, int v, uint32_t offset, int immediate) const {
    UNROLL
    for (int t = 0; t < kTokens; ++t) {
      step.x[v][t] = x_[t].vector(offset, immediate + 16 * v);
    }
  }

  DEVICE void consume(Step step) {
    Decoder decoders[kRows];
    UNROLL
    for (int r = 0; r < kRows; ++r) {
      decoders[r] = w_[r].decoder(tables_, step.groups[r]);
    }
    if constexpr (kHasGroups) {
      float products[kTokens][kRows] = {};
      float x_sums[kTokens][1] = {};
      UNROLL
      for (int v = 0; v < kVectors; ++v) {
        anchor_words(step, v);
        multiply(products, step, decoders, v);
        if constexpr (Format::kNeedsXSum) {
          const Bytes16 ones[] = {{{kOnes<T>, kOnes<T>, kOnes<T>, kOnes<T>}}};
          add_products<T>(x_sums, ones, step.x[v]);
          UNROLL
          for (int t = 0; t < kTokens; ++t) {
            anchor(x_sums[t][0]);
          }
        }
        // Decoding all the vectors at once would spill.
        for_each_sum([&](int t, int r) INLINE_LAMBDA { anchor(products[t][r]); });
        scheduling_barrier();
      }
      for_each_sum([&](int t, int r)
                       INLINE_LAMBDA { sums_[t][r] += decoders[r].scaled(products[t][r], x_sums[t][0]); });
    } else {
      UNROLL
      for (int v = 0; v < kVectors; ++v) {
        multiply(sums_, step, decoders, v);
      }
    }
  }

  // LLVM would otherwise decode the later vectors of a row's last step above the barrier in front of them.
  static DEVICE void anchor_words(Step& step, int v) {
    constexpr int kWords = Format::kLoadWords / kVectors;
    if (v > 0) {
      unrolled<kRows, kWords>([&](int r, int i) INLINE_LAMBDA { anchor(step.w[r].word[v * kWords + i]); });
    }
  }

  DEVICE void multiply(float (&sums)[kTokens][kRows], Step& step, const Decoder (&decoders)[kRows], int v) const {
    if constexpr (Prologue::kIsInLds) {
      load_x(step, v, step.x_offset, 0);
    }
    Bytes16 weights[kRows];
    UNROLL
    for (int r = 0; r < kRows; ++r) {
      weights[r] = decoders[r].vector(step.w[r], v);
    }
    add_products<T, typename Format::Value>(sums, weights, step.x[v]);
  }

  template <class F>
  static DEVICE void for_each_sum(F f) {
    unrolled<kTokens, kRows>(f);
  }

  const GroupTables& tables_;
  const uint32_t row_bytes_;
  typename Format::Row w_[kRows];
  typename Prologue::Row x_[kTokens];
  float sums_[kTokens][kRows] = {};
};

}  // namespace vllm_rocm
