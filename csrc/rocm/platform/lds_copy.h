// The ways from global memory into LDS that spare registers or vector instructions. Simd::lds_path says which an arch
// has. With `Streams` the bytes are read once, and need not push anything else out of the cache.
#pragma once

#include "platform/memory.h"
#include "platform/wave.h"

namespace vllm_rocm {

// For LdsPath::kAsync. `to` must be free from here on, and holds the 16 bytes after wait_for_copies(). Unless `valid`,
// it reads nothing and writes zeros.
template <bool Streams>
DEVICE void copy_async([[maybe_unused]] char* to, [[maybe_unused]] const char* from, [[maybe_unused]] bool valid) {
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
#elif VLLM_ROCM_SIM
  sim::begin_copy(to, valid ? from : nullptr);
#endif
}

// Ends a group of those copies.
DEVICE void commit_copies() {
#if VLLM_ROCM_NVIDIA
  asm volatile("cp.async.commit_group;" ::: "memory");
#elif VLLM_ROCM_SIM
  sim::end_group_of_copies();
#endif
}

// Waits for all of this thread's groups but the latest `Pending`.
template <class G, int Pending>
DEVICE void wait_for_copies() {
#if VLLM_ROCM_NVIDIA
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
#elif VLLM_ROCM_SIM
  if constexpr (G::kSimd.lds_path == LdsPath::kAsync) {
    sim::wait_for_groups(Pending);
  }
#endif
}

// For LdsPath::kByWave. Each lane's 16 bytes go to `first + 16 * lane`, and are there after wait_for_lds_loads().
template <class G, bool Streams>
DEVICE void load_into_lds([[maybe_unused]] char* first, [[maybe_unused]] const char* from) {
#if VLLM_ROCM_AMD
  // After its own builtin, LLVM would wait for the load in front of the next read of any part of LDS. The s_nop
  // separates the load from the write of m0. The low half of a flat address in LDS is its offset there.
  const int address = uniform(static_cast<int>(reinterpret_cast<uintptr_t>(first)));
  if constexpr (Streams) {
    asm volatile("s_nop 0\n\tglobal_load_lds_dwordx4 %1, off nt" ::"{m0}"(address), "v"(from) : "memory");
  } else {
    asm volatile("s_nop 0\n\tglobal_load_lds_dwordx4 %1, off" ::"{m0}"(address), "v"(from) : "memory");
  }
#elif VLLM_ROCM_SIM
  sim::begin_copy(first + 16 * lane_index<G>(), from);
#endif
}

// Waits for all of this wave's loads but the latest `Pending`.
template <int Pending>
DEVICE void wait_for_lds_loads() {
#if VLLM_ROCM_AMD
  constexpr int kOtherCounters = 0xf70;
  __builtin_amdgcn_s_waitcnt(Pending % 16 | Pending / 16 << 14 | kOtherCounters);
#elif VLLM_ROCM_SIM
  sim::wait_for_copies(Pending);
#endif
}

// For Transposer::kOnLoad. Of eight neighbouring lanes, lane j gets element j of the vector that each of them names.
template <class G>
DEVICE Bytes16 load_transposing([[maybe_unused]] const char* from) {
#if VLLM_ROCM_AMD
  if constexpr (G::kSimd.transposer == Transposer::kOnLoad) {
    using Source = __attribute__((address_space(1))) Native<short, 8>;
    return bit_cast<Bytes16>(__builtin_amdgcn_global_load_tr_b128_v8i16((Source*)from));
  }
#elif VLLM_ROCM_SIM
  return bit_cast<Bytes16>(sim::read_transposed<8>(from));
#endif
  return {};
}

// What a load reads in place of a row that does not exist. That costs one select, and zeroing its vectors many.
template <int Bytes>
DEVICE const char* row_of_zeros() {
  static constexpr Bytes16 kZeros[Bytes / 16] = {};
#if VLLM_ROCM_AMD
  // A choice between constant and global memory would make every load a flat one, which also waits for LDS.
  using InGlobalMemory = const __attribute__((address_space(1))) char*;
  return (const char*)reinterpret_cast<InGlobalMemory>(reinterpret_cast<uintptr_t>(kZeros));
#else
  return reinterpret_cast<const char*>(kZeros);
#endif
}

}  // namespace vllm_rocm
