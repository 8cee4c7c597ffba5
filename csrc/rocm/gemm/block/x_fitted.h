// Fits 128 columns of X into the range of fp16, by a power of two.
#pragma once

#include "gemm/formats/layout.h"
#include "platform/elements.h"
#include "platform/wave.h"

namespace vllm_rocm {

struct FittedVector {
  Bytes16 values;
  uint32_t factor;  // The bits of the fp32 that undoes the fit.
};

// Sixteen neighbouring lanes must call this together, each with a vector. Their sum of magnitudes goes to just under
// 2^15. That is cheaper to find than their largest, and leaves a normal fp16 for 2^-21 of that.
template <class G>
DEVICE FittedVector fit_to_f16(const Elements<float, 8>& x) {
  constexpr uint32_t kTop = 14u << 23;
  constexpr uint32_t kOne = 1u << 23;
  // One chain, since LLVM would pack a tree's sums, and packed instructions take no absolute values.
  float bound = __builtin_fabsf(x[0]);
  UNROLL
  for (int i = 1; i < 8; ++i) {
    bound += __builtin_fabsf(x[i]);
  }
  const uint32_t bits = bit_cast<uint32_t>(sum_over_lanes<G, kStepVectors>(bound));
  const uint32_t exponent = min_of(max_of(bits, kTop + kOne), 254 * kOne) & 255 * kOne;
  const float up = bit_cast<float>(254 * kOne + kTop - exponent);
  return {Elements<f16, 8>::from([&](int i) INLINE_LAMBDA { return x[i] * up; }).vectors[0], exponent - kTop};
}

}  // namespace vllm_rocm
