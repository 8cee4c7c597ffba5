// Lets the last of a set of workgroups to finish merge their results, which saves a launch. None waits for another.
//
//   store_partial(mine, value);
//   if (is_last_to_finish(counter, workgroups, lds<int>())) {
//     sum, in a fixed order, load_partial<V>(each);
//   }
//
// The counter is zero before the launch and after it. Its caller owns it, and only launches of one stream share it.
#pragma once

#include "platform/memory.h"
#include "platform/wave.h"

#if VLLM_ROCM_SIM
#include "sim/handoff.h"
#endif

namespace vllm_rocm {

// On a GPU these are a plain store and a plain load. The simulator checks that the handoff orders them.
template <class V>
DEVICE void store_partial(void* to, const V& value) {
#if VLLM_ROCM_SIM
  sim::note_partial(to, sizeof value);
#endif
  store(to, value);
}

template <class V>
DEVICE V load_partial(const void* from) {
#if VLLM_ROCM_SIM
  sim::require_partial(from, sizeof(V));
#endif
  return load<V>(from);
}

namespace handoff {

// On CDNA, LLVM relies on a compute unit keeping its waves' accesses in order, and some releases drop the wait that
// follows a write-back of L2. An explicit wait depends on neither.
DEVICE void wait_for_memory() {
#if VLLM_ROCM_AMD && defined(__GFX9__)
  asm volatile("s_waitcnt vmcnt(0)" ::: "memory");
#endif
}

// The fences have the scope of the device, because MI300 has an L2 for each die. NVIDIA's are part of the count.
DEVICE void release() {
#if VLLM_ROCM_AMD
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent");
  wait_for_memory();
#elif VLLM_ROCM_SIM
  sim::release();
#endif
}

DEVICE void acquire() {
#if VLLM_ROCM_AMD
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "agent");
  wait_for_memory();
#elif VLLM_ROCM_SIM
  sim::acquire();
#endif
}

// Returns how many had counted before.
DEVICE int count(int* counter) {
#if VLLM_ROCM_AMD
  return __hip_atomic_fetch_add(counter, 1, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
#elif VLLM_ROCM_NVIDIA
  int before;
  asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], 1;" : "=r"(before) : "l"(counter) : "memory");
  return before;
#else
  return sim::count(counter);
#endif
}

DEVICE void reset(int* counter) {
#if VLLM_ROCM_AMD
  __hip_atomic_store(counter, 0, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
#elif VLLM_ROCM_NVIDIA
  asm volatile("st.relaxed.gpu.global.s32 [%0], 0;" ::"l"(counter) : "memory");
#else
  sim::reset(counter);
#endif
}

}  // namespace handoff

// Unlike block_barrier, this also orders the workgroup's own accesses to global memory.
#if VLLM_ROCM_AMD
DEVICE void global_memory_barrier() {
  handoff::wait_for_memory();
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
#elif VLLM_ROCM_NVIDIA
DEVICE void global_memory_barrier() { __syncthreads(); }
#else
DEVICE void global_memory_barrier(int line = __builtin_LINE()) {
  sim::block_barrier(line);
  sim::pass_global_memory_barrier();
}
#endif

// Every thread of each of the set's `workgroups` calls this once. In the last workgroup it returns true, and whatever
// the others did before their calls has then happened, their loads included.
//
// `verdict` is a word of LDS. It may be in use up to the call, and is free again after the next barrier. Every thread
// runs `meanwhile` while the count is on its way. That work is no part of the handoff.
template <class Meanwhile>
DEVICE bool is_last_to_finish(int* counter, int workgroups, int* verdict, Meanwhile meanwhile) {
  // One thread's fences then serve the workgroup, so a cache is written back once and not for each wave.
  global_memory_barrier();
  if (thread_index() == 0) {
    handoff::release();
    const bool is_last = handoff::count(counter) == workgroups - 1;
    if (is_last) {
      handoff::acquire();
      handoff::reset(counter);
    }
    *verdict = is_last;
  }
  meanwhile();
  global_memory_barrier();
  return uniform(*verdict);
}

DEVICE bool is_last_to_finish(int* counter, int workgroups, int* verdict) {
  return is_last_to_finish(counter, workgroups, verdict, []() INLINE_LAMBDA {});
}

}  // namespace vllm_rocm
