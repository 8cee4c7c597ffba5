// An RMSNorm between two products, which then costs neither a launch nor any work in a main loop.
//
//   the product before    writes Y, Y times the norm's weight, and the sum of the squares of each row tile of Y
//   the product after     takes the second as its X, and multiplies its sums by the rstd of the third
//
// Nothing knows a token's largest value when the weight is applied, so this needs the range of bf16.
#pragma once

#include "gemm/block/launch.h"
#include "platform/elements.h"
#include "platform/wave.h"

namespace vllm_rocm {

// The lanes of a row tile must call this together, each with `Count` neighbouring elements of Y from `at`, which is
// negative where there are none.
template <class G, int Count>
DEVICE void prepare_norm(const NextNorm& norm, int64_t at, const float (&y)[Count], const uint32_t (&weights)[Count]) {
  float squares = 0.0f;
  UNROLL
  for (const float each : y) {
    squares += each * each;
  }
  squares = sum_over_lanes<G, kTileRows / Count>(squares);
  if (at < 0) {
    return;
  }
  UNROLL
  for (int i = 0; i < Count; ++i) {
    const float weight = widen_half(weights[i], DType::kBf16) + norm.weight_offset;
    norm.weighted[at + i] = narrow<bf16>(y[i] * (weight * (1.0f / kNormHeadroom))).bits;
  }
  if (at % kTileRows == 0) {
    norm.squares[at / kTileRows] = squares;
  }
}

// What a token's sums must be multiplied by, in every lane of the wave.
template <class G>
DEVICE float finish_norm(const BlockArgs& args, uint32_t token) {
  constexpr int kLoads = 4;  // In flight together.
  const uint32_t count = args.vectors * kVectorColumns / (4 * kTileRows);
  const float* squares = args.squares + 4 * count * token;
  float sum = 0.0f;
  NO_UNROLL
  for (uint32_t first = lane_index<G>(); first < count; first += kLoads * G::kWave) {
    Bytes16 fours[kLoads];
    UNROLL
    for (int i = 0; i < kLoads; ++i) {
      fours[i] = load<Bytes16>(squares + 4 * min_of(first + i * G::kWave, count - 1));
    }
    unrolled<kLoads, 4>([&](int i, int j) INLINE_LAMBDA {
      sum += first + i * G::kWave < count ? bit_cast<float>(fours[i].word[j]) : 0.0f;
    });
  }
  return kNormHeadroom * fast_rsqrt(sum_over_lanes<G>(sum) * args.norm.inverse_k + args.norm.epsilon);
}

}  // namespace vllm_rocm
