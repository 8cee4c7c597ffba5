// One kernel for each thing that the audit must catch, and one that it must pass.
#include "platform/handoff.h"

#define KERNEL(threads) extern "C" __global__ __attribute__((amdgpu_flat_work_group_size(1, threads))) void

KERNEL(256) sound(float* out) { *out = 1; }
KERNEL(256) stub(float*) {}
KERNEL(64) low_bound(float* out) { *out = 1; }

KERNEL(256) traps(float* out) {
  if (*out) {
    __builtin_trap();
  }
  *out = 1;
}

KERNEL(256) much_lds(float* out) {
  __shared__ volatile float table[16000];
  *out = table[__builtin_amdgcn_workitem_id_x()];
}

KERNEL(256) scratch(float* out) {
  volatile float table[512];
  *out = table[__builtin_amdgcn_workitem_id_x()];
}

KERNEL(1024) spills(volatile float* out) {
  float held[300];
#pragma unroll
  for (int i = 0; i < 300; ++i) {
    held[i] = out[i];
  }
#pragma unroll
  for (int i = 0; i < 300; ++i) {
    out[i] = held[299 - i];
  }
}

using namespace vllm_rocm;

enum class Flaw { kNone, kNoRelease, kReleaseOfOneWave, kNoBarrier, kNoAcquire, kAcquireOfWorkgroup };

template <Flaw F>
DEVICE bool is_last_with_flaw(int* counter) {
  if (F == Flaw::kNoRelease || F == Flaw::kReleaseOfOneWave) {
#ifdef __gfx906__
    asm volatile("s_barrier" ::: "memory");  // LLVM waits for everything before a barrier that it knows of.
#else
    block_barrier();
#endif
  } else if (F != Flaw::kNoBarrier) {
    global_memory_barrier();
  }
  if (thread_index() == 0) {
    if (F != Flaw::kNoRelease) {
      handoff::release();
    }
    *lds<int>() = handoff::count(counter) == 7;
    if (F == Flaw::kAcquireOfWorkgroup) {
      __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
    } else if (F != Flaw::kNoAcquire) {
      handoff::acquire();
    }
  }
  global_memory_barrier();
  return *lds<int>();
}

#define MERGING(name, threads, is_last)                                                 \
  KERNEL(threads) name(float* partials, int* counter) {                                 \
    partials[256 * __builtin_amdgcn_workgroup_id_x() + thread_index()] = 1;             \
    if (is_last) {                                                                      \
      partials[thread_index()] += load_partial<float>(partials + 256 + thread_index()); \
    }                                                                                   \
  }

// Only a device with several L2 caches needs more than each wave's wait for its stores.
DEVICE bool is_last_without_write_back(int* counter) {
  global_memory_barrier();
  if (thread_index() == 0) {
    *lds<int>() = handoff::count(counter) == 7;
    handoff::acquire();
  }
  global_memory_barrier();
  return *lds<int>();
}

MERGING(hands_off, 256, is_last_to_finish(counter, 8, lds<int>()))
MERGING(hands_off_in_one_wave, 32, is_last_to_finish(counter, 8, lds<int>()))
MERGING(hands_off_step_by_step, 256, is_last_with_flaw<Flaw::kNone>(counter))
MERGING(no_release, 256, is_last_with_flaw<Flaw::kNoRelease>(counter))
MERGING(release_of_one_wave, 256, is_last_with_flaw<Flaw::kReleaseOfOneWave>(counter))
MERGING(no_write_back, 256, is_last_without_write_back(counter))
MERGING(no_barrier, 256, is_last_with_flaw<Flaw::kNoBarrier>(counter))
MERGING(no_acquire, 256, is_last_with_flaw<Flaw::kNoAcquire>(counter))
MERGING(acquire_of_workgroup, 256, is_last_with_flaw<Flaw::kAcquireOfWorkgroup>(counter))
