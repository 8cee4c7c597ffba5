// What platform/handoff.h tells the simulator. handoff_ledger.h has the rules that it checks.
#pragma once

#include <cstddef>

namespace vllm_rocm::sim {

void note_partial(const void* address, size_t bytes);
void require_partial(const void* address, size_t bytes);

// Each thread calls this as it leaves such a barrier.
void pass_global_memory_barrier();

void release();
void acquire();
int count(int* counter);
void reset(int* counter);

}  // namespace vllm_rocm::sim
