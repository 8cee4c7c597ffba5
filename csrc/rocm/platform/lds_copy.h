// Copies from global memory into LDS that run behind the arithmetic.
#pragma once

#include "platform/memory.h"

namespace vllm_rocm {

// One 16-byte copy. Its destination must be free from begin(), and holds the bytes after wait_for_copies() and
// finish(). With Simd::async_lds_copy the hardware does all of it. Otherwise the bytes pass through registers. With
// `Streams` the bytes are read once, and need not push anything else out of the cache.
template <bool Streams>
class LdsCopy {
 public:
  // Writes zeros unless `valid`. `from` must be readable all the same.
  DEVICE void begin([[maybe_unused]] char* to, const char* from, [[maybe_unused]] bool valid) {
#if VLLM_ROCM_NVIDIA
    const uint32_t address = __cvta_generic_to_shared(to);
    const uint32_t size = valid ? 16 : 0;
    if constexpr (Streams) {
      uint64_t policy;
      asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
      // Given a policy and an address with a uniform part, CUDA 13.0's ptxas makes an illegal instruction. threadIdx.y
      // is zero, and hides that part.
      asm volatile(
          "cp.async.cg.shared.global.L2::cache_hint.L2::256B [%0], [%1], 16, %2, %3;" ::"r"(address ^ threadIdx.y << 4),
          "l"(from), "r"(size), "l"(policy)
          : "memory");
    } else {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(size) : "memory");
    }
#else
    bytes_ = Streams ? load_streaming<true>(from) : load<Bytes16>(from);
#if VLLM_ROCM_SIM
    std::memset(to, 0xff, 16);  // So that a read before the copy has finished shows, as it would on NVIDIA.
#endif
#endif
  }

  DEVICE void finish([[maybe_unused]] char* to, [[maybe_unused]] bool valid) const {
#if !VLLM_ROCM_NVIDIA
    store(to, zeros_unless(valid, bytes_));
#endif
  }

 private:
#if !VLLM_ROCM_NVIDIA
  Bytes16 bytes_;
#endif
};

// Ends a group of copies.
DEVICE void commit_copies() {
#if VLLM_ROCM_NVIDIA
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's groups but the latest `Pending`.
template <int Pending>
DEVICE void wait_for_copies() {
#if VLLM_ROCM_NVIDIA
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
#endif
}

}  // namespace vllm_rocm
