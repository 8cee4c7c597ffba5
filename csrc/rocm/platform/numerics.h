// Conversions and dot products. Every narrowing rounds to nearest even.
#pragma once

#include "platform/compiler.h"
#include "platform/dtype.h"

namespace vllm_rocm {

struct Float2 {
  float low;
  float high;
};

DEVICE float widen(float value) { return value; }
DEVICE float widen(bf16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }

DEVICE float widen(f16 value) {
#if VLLM_ROCM_AMD
  return bit_cast<_Float16>(value);
#elif VLLM_ROCM_NVIDIA
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
#else
  return sim::widen_f16(value.bits);
#endif
}

// The two 16-bit elements of a word.
template <class T>
DEVICE Float2 widen_pair(uint32_t pair) {
  if constexpr (std::is_same_v<T, bf16>) {
    return {bit_cast<float>(pair << 16), bit_cast<float>(pair & 0xffff0000u)};
  } else {
    return {widen(f16{static_cast<uint16_t>(pair)}), widen(f16{static_cast<uint16_t>(pair >> 16)})};
  }
}

template <class T>
DEVICE uint32_t narrow_pair(float low, float high) {
  constexpr bool kBf16 = std::is_same_v<T, bf16>;
#if VLLM_ROCM_AMD
  // Where there is no bf16 instruction, the compiler expands the conversion.
  using Pair = Native<std::conditional_t<kBf16, __bf16, _Float16>, 2>;
  return bit_cast<uint32_t>(__builtin_convertvector(Native<float, 2>{low, high}, Pair));
#elif VLLM_ROCM_NVIDIA
  uint32_t pair;
  if constexpr (kBf16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
#else
  constexpr auto convert = kBf16 ? sim::narrow_bf16 : sim::narrow_f16;
  return convert(low) | uint32_t{convert(high)} << 16;
#endif
}

template <class T>
DEVICE T narrow(float value) {
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else {
    return T{static_cast<uint16_t>(narrow_pair<T>(value, 0.0f))};
  }
}

// For code outside hot loops, where one kernel can serve fp16 and bf16.
DEVICE float widen_half(uint16_t bits, DType dtype) {
  return dtype == DType::kF16 ? widen(f16{bits}) : widen(bf16{bits});
}

DEVICE uint16_t narrow_half(float value, DType dtype) {
  return dtype == DType::kF16 ? narrow<f16>(value).bits : narrow<bf16>(value).bits;
}

DEVICE Float2 widen_half_pair(uint32_t pair, DType dtype) {
  const Float2 as_f16 = widen_pair<f16>(pair);
  const Float2 as_bf16 = widen_pair<bf16>(pair);
  const bool is_f16 = dtype == DType::kF16;
  return {is_f16 ? as_f16.low : as_bf16.low, is_f16 ? as_f16.high : as_bf16.high};
}

DEVICE uint32_t narrow_half_pair(Float2 values, DType dtype) {
  return dtype == DType::kF16 ? narrow_pair<f16>(values.low, values.high) : narrow_pair<bf16>(values.low, values.high);
}

DEVICE float fused_multiply_add(float a, float b, float c) {
#if VLLM_ROCM_SIM
  return static_cast<float>(double{a} * b + c);  // The product is exact, and this is faster than libm's fmaf.
#elif VLLM_ROCM_AMD
  return __builtin_fmaf(a, b, c);
#else
  return __fmaf_rn(a, b, c);
#endif
}

// Ignores a NaN.
DEVICE float maximum(float a, float b) {
#if VLLM_ROCM_AMD
  return __builtin_fmaxf(a, b);
#elif VLLM_ROCM_NVIDIA
  return fmaxf(a, b);
#else
  return b > a || a != a ? b : a;
#endif
}

// These three are the hardware's approximations, good to about one fp32 ulp. Subnormals count as zero.
#if VLLM_ROCM_AMD
DEVICE float fast_rsqrt(float x) { return __builtin_amdgcn_rsqf(x); }
DEVICE float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
#elif VLLM_ROCM_NVIDIA
#define VLLM_ROCM_APPROXIMATE(name, instruction)          \
  DEVICE float name(float x) {                            \
    asm(instruction ".approx.ftz.f32 %0, %0;" : "+f"(x)); \
    return x;                                             \
  }
VLLM_ROCM_APPROXIMATE(fast_rsqrt, "rsqrt")
VLLM_ROCM_APPROXIMATE(fast_reciprocal, "rcp")
VLLM_ROCM_APPROXIMATE(fast_exp2, "ex2")
#undef VLLM_ROCM_APPROXIMATE
#else
DEVICE float fast_rsqrt(float x) { return 1.0f / __builtin_sqrtf(x); }
DEVICE float fast_reciprocal(float x) { return 1.0f / x; }
DEVICE float fast_exp2(float x) { return __builtin_exp2f(x); }
#endif

// value * sigmoid(z). exp(-|z|) is applied in two halves: alone, it would underflow before the product does.
DEVICE float times_sigmoid(float value, float z) {
  constexpr float kHalfLog2E = 0.72134752044448170f;
  const float root = fast_exp2(-kHalfLog2E * (z < 0.0f ? -z : z));
  return (z < 0.0f ? value * root * root : value) * fast_reciprocal(1.0f + root * root);
}

// sum + a.low * b.low + a.high * b.high, with fp32 products.
template <class T>
DEVICE float dot2(uint32_t a, uint32_t b, float sum) {
#if VLLM_ROCM_AMD
  if constexpr (std::is_same_v<T, f16> && kDevice.dot2_f16) {
    using Pair = Native<_Float16, 2>;
    return __builtin_amdgcn_fdot2(bit_cast<Pair>(a), bit_cast<Pair>(b), sum, false);
  } else if constexpr (std::is_same_v<T, bf16> && kDevice.dot2_bf16) {
    using Pair = Native<short, 2>;
    return __builtin_amdgcn_fdot2_f32_bf16(bit_cast<Pair>(a), bit_cast<Pair>(b), sum, false);
  }
#endif
  const Float2 x = widen_pair<T>(a);
  const Float2 y = widen_pair<T>(b);
#if VLLM_ROCM_AMD
  // Left as products and sums, ROCm's vectorizer pairs the sums and leaves the products outside their FMAs.
  return fused_multiply_add(x.high, y.high, fused_multiply_add(x.low, y.low, sum));
#else
  return x.high * y.high + (x.low * y.low + sum);
#endif
}

}  // namespace vllm_rocm
