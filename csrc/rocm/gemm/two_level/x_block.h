// One step of one token's X, as the two-level kernels take it from LDS or from memory.
//
//   | vector 0 of chunks 0, 1, 2, 3 | vector 1 ... | vector 3 ... | chunk 0: sum, sum, factor, factor | chunk 1 ...
//
// The values are fp16, and the factor takes them back to their own range. Each sum covers 16 columns, and is what a
// group's offset multiplies.
#pragma once

#include "gemm/block/x_fitted.h"
#include "gemm/two_level/format.h"
#include "platform/packed.h"

namespace vllm_rocm {

// Where a step's vectors lie, as the other formats' `Codes` say it. A lane's vector v of instruction j is vector j of
// its v-th chunk.
template <int Groups>
struct ChunkOrder {
  static DEVICE uint32_t lane_vector(uint32_t group) { return group; }
  static constexpr uint32_t later_vector(int j, int v) { return 4 * j + v * Groups; }
};

// For the matrix unit, a sum is two fp16 values that add up to it.
enum class XSums { kNone, kFloat, kHalves };

inline constexpr int kExtrasOffset = 16 * kStepVectors;

// Sixteen neighbouring lanes must call this together, each with its vector.
template <class G, XSums Sums>
DEVICE void store_x_block(char* block, const FittedVector& x) {
  const uint32_t chunk = lane_index<G>() % kStepVectors / 4;
  const uint32_t vector = lane_index<G>() % 4;
  store(block + 16 * (4 * vector + chunk), x.values);
  uint32_t extra = x.factor;
  if constexpr (Sums != XSums::kNone) {
    // The offsets cancel a part of the codes' products, so they must meet the same rounded values.
    float sum = 0.0f;
    UNROLL
    for (const uint32_t pair : x.values.word) {
      sum = dot2<f16>(pair, kOnes<f16>, sum);
    }
    sum = sum_over_lanes<G, 2>(sum);
    const float upper = bit_cast<float>(bit_cast<uint32_t>(sum) & 0xffffe000u);
    const uint32_t stored = Sums == XSums::kFloat ? bit_cast<uint32_t>(sum) : narrow_pair<f16>(upper, sum - upper);
    extra = vector % 2 ? extra : stored;
  }
  store(block + kExtrasOffset + 16 * chunk + 4 * (vector / 2 + vector % 2 * 2), extra);
}

}  // namespace vllm_rocm
