// For waves that work on their own, with no barrier between them.
#pragma once

#include "platform/wave.h"

namespace vllm_rocm {

// Every lane must reach this. It tells ptxas that the lanes agree, without which each later shuffle gets a second path
// for lanes that have diverged.
DEVICE uint32_t agreed(uint32_t value) {
#if VLLM_ROCM_NVIDIA
  return __shfl_sync(~0u, value, 0);
#else
  return uniform(value);
#endif
}

// The lanes then see what the others have written to LDS. On AMD it only holds the compiler back, since a wave's LDS
// accesses stay in order.
DEVICE void wave_barrier() {
#if VLLM_ROCM_AMD
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront", "local");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront", "local");
#elif VLLM_ROCM_NVIDIA
  __syncwarp();
#else
  sim::ballot(true);
#endif
}

}  // namespace vllm_rocm
