// Arithmetic on whole 32-bit words: pairs of fp16, and fp8 in fours.
#pragma once

#include "platform/memory.h"
#include "platform/numerics.h"

namespace vllm_rocm {

// A pair of ones.
template <class T>
inline constexpr uint32_t kOnes = std::is_same_v<T, bf16> ? 0x3f803f80u : 0x3c003c00u;

// (word & Mask) | Fill, as one instruction. Compilers split it when they see two constants.
template <uint32_t Mask, uint32_t Fill>
DEVICE uint32_t mask_and_fill(uint32_t word) {
#if VLLM_ROCM_NVIDIA
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "n"(Mask), "n"(Fill));
  return word;
#else
  uint32_t fill = Fill;
#if VLLM_ROCM_AMD
  asm("" : "+v"(fill));
#endif
  return (word & Mask) | fill;
#endif
}

DEVICE uint32_t subtract_f16_pairs(uint32_t a, uint32_t b) {
#if VLLM_ROCM_AMD
  return bit_cast<uint32_t>(bit_cast<Native<_Float16, 2>>(a) - bit_cast<Native<_Float16, 2>>(b));
#elif VLLM_ROCM_NVIDIA
  asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
#else
  const Float2 x = widen_pair<f16>(a);
  const Float2 y = widen_pair<f16>(b);
  return narrow_pair<f16>(x.low - y.low, x.high - y.high);
#endif
}

DEVICE uint32_t multiply_f16_pairs(uint32_t a, uint32_t b) {
#if VLLM_ROCM_AMD
  return bit_cast<uint32_t>(bit_cast<Native<_Float16, 2>>(a) * bit_cast<Native<_Float16, 2>>(b));
#elif VLLM_ROCM_NVIDIA
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
#else
  const Float2 x = widen_pair<f16>(a);
  const Float2 y = widen_pair<f16>(b);
  return narrow_pair<f16>(x.low * y.low, x.high * y.high);
#endif
}

// a * b + c, rounded once.
DEVICE uint32_t multiply_add_f16_pairs(uint32_t a, uint32_t b, uint32_t c) {
#if VLLM_ROCM_AMD
  using Pair = Native<_Float16, 2>;
  return bit_cast<uint32_t>(__builtin_elementwise_fma(bit_cast<Pair>(a), bit_cast<Pair>(b), bit_cast<Pair>(c)));
#elif VLLM_ROCM_NVIDIA
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
#else
  const Float2 x = widen_pair<f16>(a);
  const Float2 y = widen_pair<f16>(b);
  const Float2 z = widen_pair<f16>(c);
  return narrow_pair<f16>(fused_multiply_add(x.low, y.low, z.low), fused_multiply_add(x.high, y.high, z.high));
#endif
}

// Whether multiply_add_bf16_pairs is one instruction.
#if VLLM_ROCM_NVIDIA
inline constexpr bool kHasBf16Arithmetic = true;
#else
inline constexpr bool kHasBf16Arithmetic = false;
#endif

// a * b + c. The default c is minus zero, which adds nothing.
DEVICE uint32_t multiply_add_bf16_pairs(uint32_t a, uint32_t b, uint32_t c = 0x80008000u) {
#if VLLM_ROCM_NVIDIA
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
#else
  const Float2 x = widen_pair<bf16>(a);
  const Float2 y = widen_pair<bf16>(b);
  const Float2 z = widen_pair<bf16>(c);
  return narrow_pair<bf16>(fused_multiply_add(x.low, y.low, z.low), fused_multiply_add(x.high, y.high, z.high));
#endif
}

template <class T>
inline constexpr Fp8 kEncodingOf = std::is_same_v<T, e4m3fn> ? Fp8::kE4m3fn : Fp8::kE4m3fnuz;

// The low or the high halves of two words, as one pair.
DEVICE uint32_t join_halves(uint32_t a, uint32_t b, bool high) {
#if VLLM_ROCM_AMD
  return __builtin_amdgcn_perm(b, a, high ? 0x07060302u : 0x05040100u);
#elif VLLM_ROCM_NVIDIA
  return __byte_perm(a, b, high ? 0x7632 : 0x5410);
#else
  return high ? a >> 16 | (b & 0xffff0000u) : (a & 0xffffu) | b << 16;
#endif
}

// AMD's packed instructions can pick the half themselves, where the compiler sees that it is repeated.
DEVICE uint32_t low_half_twice(uint32_t word) {
#if VLLM_ROCM_AMD
  const auto half = bit_cast<_Float16>(static_cast<uint16_t>(word));
  return bit_cast<uint32_t>(Native<_Float16, 2>{half, half});
#else
  return join_halves(word, word, false);
#endif
}

// dot2 of `pair` with join_halves(a, b, high). Where the elements are widened anyway, they are never joined.
template <class T>
DEVICE float dot2_across(uint32_t pair, uint32_t a, uint32_t b, bool high, float sum) {
  if constexpr (std::is_same_v<T, f16>) {
    return dot2<T>(pair, join_halves(a, b, high), sum);
  }
  const Float2 p = widen_pair<T>(pair);
  const Float2 x = widen_pair<T>(a);
  const Float2 y = widen_pair<T>(b);
  return p.high * (high ? y.high : y.low) + (p.low * (high ? x.high : x.low) + sum);
}

// Bytes 0 and 2 of a word as an fp16 pair, exactly, subnormals and NaN included. `ocp` means e4m3fn, not e4m3fnuz.
DEVICE uint32_t even_fp8_as_f16(uint32_t word, bool ocp) {
  const uint32_t magnitude = word & 0x007f007fu;
  const uint32_t sign = word & 0x00800080u;
  // NaN is all ones in e4m3fn and minus zero in e4m3fnuz. Either way this sets bit 7 of just those codes.
  const uint32_t is_nan = ocp ? (magnitude + 0x00010001u) & 0x00800080u : (0x00800080u - magnitude) & sign;
  const uint32_t unscaled = magnitude << 7 | sign << 8 | is_nan * 0xfcu;
  return multiply_f16_pairs(unscaled, ocp ? 0x5c005c00u : 0x58005800u);  // 256 or 128: the biases' difference.
}

// Four fp8 values as 16-bit ones, in order and exactly.
template <class T>
DEVICE Words<2> widen_fp8(uint32_t word, bool ocp) {
  const uint32_t even = even_fp8_as_f16(word, ocp);
  const uint32_t odd = even_fp8_as_f16(word >> 8, ocp);
  if constexpr (std::is_same_v<T, f16>) {
    return {{join_halves(even, odd, false), join_halves(even, odd, true)}};
  }
  // Four bits of mantissa lose nothing when an fp32 is cut to its top half.
  const auto top_halves = [](float a, float b)
                              INLINE_LAMBDA { return join_halves(bit_cast<uint32_t>(a), bit_cast<uint32_t>(b), true); };
  const Float2 a = widen_pair<f16>(even);
  const Float2 b = widen_pair<f16>(odd);
  return {{top_halves(a.low, b.low), top_halves(a.high, b.high)}};
}

// To nearest even, saturating.
DEVICE uint32_t narrow_fp8(float value, bool ocp) {
  if (value != value) {
    return ocp ? 0x7f : 0x80;
  }
  const uint32_t sign = bit_cast<uint32_t>(value) >> 24 & 0x80;
  // e4m3fnuz's code for a value is e4m3fn's for twice that, except that it has a use for the last one.
  const float magnitude = min_of((sign ? -value : value) * (ocp ? 1.0f : 2.0f), ocp ? 448.0f : 480.0f);
  const uint32_t bits = bit_cast<uint32_t>(magnitude);
  const uint32_t code = magnitude < 0x1p-6f ? bit_cast<uint32_t>(magnitude + 0x1p14f) & 0xf
                                            : (bits - (120u << 23) + 0x7ffffu + (bits >> 20 & 1)) >> 20;
  return code || ocp ? code | sign : 0;
}

// sum + the products of the elements of two words, in fp32.
template <class T>
DEVICE float dot_word(uint32_t a, uint32_t b, float sum) {
  if constexpr (sizeof(T) == 2) {
    return dot2<T>(a, b, sum);
  } else {
#if VLLM_ROCM_AMD
    if constexpr (kDevice.fp8 == kEncodingOf<T>) {
      const auto p = __builtin_amdgcn_cvt_pk_f32_fp8(a, false);
      const auto q = __builtin_amdgcn_cvt_pk_f32_fp8(b, false);
      const auto r = __builtin_amdgcn_cvt_pk_f32_fp8(a, true);
      const auto s = __builtin_amdgcn_cvt_pk_f32_fp8(b, true);
      return r[1] * s[1] + (r[0] * s[0] + (p[1] * q[1] + (p[0] * q[0] + sum)));
    }
#elif VLLM_ROCM_NVIDIA
    if constexpr (kDevice.fp8 == kEncodingOf<T>) {
      const auto convert = [](uint32_t two) {
        uint32_t pair;
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(static_cast<uint16_t>(two)));
        return pair;
      };
      return dot2<f16>(convert(a >> 16), convert(b >> 16), dot2<f16>(convert(a), convert(b), sum));
    }
#endif
    constexpr bool kOcp = kEncodingOf<T> == Fp8::kE4m3fn;
    sum = dot2<f16>(even_fp8_as_f16(a, kOcp), even_fp8_as_f16(b, kOcp), sum);
    return dot2<f16>(even_fp8_as_f16(a >> 8, kOcp), even_fp8_as_f16(b >> 8, kOcp), sum);
  }
}

// A register tile: sums[t][r] += the dot product of x[t] and w[r]. It goes word by word, so that where elements must
// be widened first, only a few wide values are live at once.
template <class T, int Tokens, int Rows, int N>
DEVICE void add_products(float (&sums)[Tokens][Rows], const Words<N> (&w)[Rows], const Words<N> (&x)[Tokens]) {
  UNROLL
  for (int i = 0; i < N; ++i) {
    UNROLL
    for (int t = 0; t < Tokens; ++t) {
      UNROLL
      for (int r = 0; r < Rows; ++r) {
        sums[t][r] = dot_word<T>(w[r].word[i], x[t].word[i], sums[t][r]);
      }
    }
  }
}

}  // namespace vllm_rocm
