// The plan of the kernel that only reads, against which benchmarks measure the others.
#pragma once

#include "platform/kernel_list.h"

namespace vllm_rocm {

inline constexpr int kReadThreads = 256;
inline constexpr int kReadDepth = 4;

// Each thread makes kReadDepth 16-byte loads in each of its iterations.
inline Geometry plan_read(int64_t vectors, int iterations) {
  return {ceil_div(vectors, int64_t{kReadThreads} * kReadDepth * iterations), 1, kReadThreads, 0};
}

inline std::vector<KernelDemand> bandwidth_demands(const Arch&) { return {{"read_only", kReadThreads, 0}}; }

}  // namespace vllm_rocm
