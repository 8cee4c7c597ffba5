// One token, after RMSNorm, times a few dense rows, on FMAs. The workgroup's threads split k, and rstd multiplies the
// finished sums. It serves weights that are too small to deserve a launch or a main loop of their own.
#pragma once

#include "gemm/launch.h"
#include "platform/elements.h"
#include "platform/wave.h"

namespace vllm_rocm {

template <class G>
class FewRows {
 public:
  // Every thread must make this. row_of(r) is the address of a row of `Weight`s. The norm may be absent.
  template <class T, class Weight, class RowOf>
  static DEVICE FewRows multiply(const char* x, const NormArgs& norm, uint32_t k, uint32_t threads, RowOf row_of) {
    using Vector = Elements<T, 8>;
    float sums[kSums] = {};
    NO_UNROLL
    for (uint32_t at = 8 * thread_index(); at < k; at += 8 * threads) {
      const Vector values = Vector::read(x, at);
      const Vector weight = Vector::read(norm.weight ? norm.weight : x, at);
      Elements<Weight, 8> w[kFewRows];
      UNROLL
      for (int r = 0; r < kFewRows; ++r) {
        w[r] = Elements<Weight, 8>::read(row_of(r), at);
      }
      unrolled<8, kFewRows>([&](int i, int r) INLINE_LAMBDA {
        sums[r] += values[i] * (norm.weight ? weight[i] + norm.weight_offset : 1.0f) * w[r][i];
      });
      sums[kSquares] += sum_of_squares(values);
    }
    UNROLL
    for (int i = 0; i < kSums; ++i) {
      const float sum = sum_over_lanes<G>(sums[i]);
      if (lane_index<G>() == 0) {
        lds<float>()[wave_index<G>() * kSums + i] = sum;
      }
    }
    block_barrier();
    FewRows rows;
    rows.waves_ = threads / G::kWave;
    rows.rstd_ = norm.weight ? fast_rsqrt(rows.total(kSquares) * norm.inverse_k + norm.epsilon) : 1.0f;
    return rows;
  }

  DEVICE float rstd() const { return rstd_; }
  DEVICE float result(int r) const { return total(r) * rstd_; }

 private:
  static constexpr int kSquares = kFewRows;  // Their sum follows the rows'.
  static constexpr int kSums = kFewRows + 1;

  DEVICE float total(int i) const {
    float sum = 0.0f;
    for (uint32_t wave = 0; wave < waves_; ++wave) {
      sum += lds<float>()[wave * kSums + i];
    }
    return sum;
  }

  uint32_t waves_;
  float rstd_;
};

}  // namespace vllm_rocm
