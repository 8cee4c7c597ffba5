// What differs between the compilers, and which architecture this pass compiles for.
#pragma once

#include <cstdint>
#include <type_traits>

#include "platform/arch.h"

#if defined(__HIP__)
#define VLLM_ROCM_AMD 1
#elif defined(__CUDACC__)
#define VLLM_ROCM_NVIDIA 1
#else
#define VLLM_ROCM_SIM 1
#include "sim/transpose.h"
#include "sim/workgroup.h"
#endif

#if VLLM_ROCM_SIM
#define DEVICE inline
#define INLINE_LAMBDA
#define UNROLL
#define NO_UNROLL
#else
#define DEVICE __device__ inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#endif

namespace vllm_rocm {

// All that a kernel knows of its GPU. Host code never sees it, because one library holds several wave sizes.
template <int Wave, Matrix M>
struct Gpu {
  static constexpr int kWave = Wave;
  static constexpr Matrix kMatrix = M;
  static constexpr Simd kSimd = find_simd(Wave, M);
};

#if defined(__HIP_DEVICE_COMPILE__)
inline constexpr Generation kDevice = *find_arch(__amdgcn_processor__);
#elif VLLM_ROCM_NVIDIA && __CUDA_ARCH__ >= 900
inline constexpr Generation kDevice = kHopper;
#elif VLLM_ROCM_NVIDIA
inline constexpr Generation kDevice = kAmpere;
#elif VLLM_ROCM_AMD
inline constexpr Generation kDevice = kGcn5;  // The host pass parses device code, and emits none of it.
#endif

#if VLLM_ROCM_AMD
template <class T, int N>
using Native = T __attribute__((ext_vector_type(N)));
#endif

template <class To, class From>
DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
#if VLLM_ROCM_NVIDIA
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
#else
  return __builtin_bit_cast(To, from);
#endif
}

// Calls f(i, j) for each i below Outer and j below Inner, unrolled, so that arrays indexed by them stay in registers.
template <int Outer, int Inner, class F>
DEVICE void unrolled(F f) {
  UNROLL
  for (int i = 0; i < Outer; ++i) {
    UNROLL
    for (int j = 0; j < Inner; ++j) {
      f(i, j);
    }
  }
}

template <class T>
constexpr T min_of(T a, T b) {
  return b < a ? b : a;
}

template <class T>
constexpr T max_of(T a, T b) {
  return a < b ? b : a;
}

}  // namespace vllm_rocm
