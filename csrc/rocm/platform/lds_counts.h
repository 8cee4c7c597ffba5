// Counts in LDS that any thread may add to. They are integers, so the order of the additions does not show.
#pragma once

#include "platform/compiler.h"

namespace vllm_rocm {

// The other threads see it after the next barrier.
DEVICE void count_in_lds(uint32_t* count) {
#if VLLM_ROCM_AMD
  __hip_atomic_fetch_add(count, 1u, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP);
#elif VLLM_ROCM_NVIDIA
  atomicAdd(count, 1u);
#else
  ++*count;  // A workgroup's fibers take turns.
#endif
}

}  // namespace vllm_rocm
