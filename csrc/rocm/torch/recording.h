// Where an op's results and its scratch memory come from. The fused decoder replays calls at addresses of its own.
#pragma once

#include <cstdint>

namespace vllm_rocm {

// The address for the op's next tensor, or null if torch should allocate it.
void* lent_address(int64_t bytes, bool on_gpu, int device_index);

// Lets Python match a call's results with the order in which it allocated them.
void note_allocation(const void* address, int64_t bytes);

}  // namespace vllm_rocm
