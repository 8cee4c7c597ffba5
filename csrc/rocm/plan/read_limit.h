// The plan of the kernel that benchmarks measure the others against.
#pragma once

#include <vector>

#include "plan/geometry.h"

namespace vllm_rocm {

inline constexpr int kReadThreads = 256;
inline constexpr int kReadDepth = 4;

// Each thread makes `rounds` rounds of kReadDepth 16-byte loads.
inline Geometry plan_read(int64_t runs, int rounds) {
  return {ceil_div(runs, int64_t{kReadThreads} * kReadDepth * rounds), 1, kReadThreads, 0};
}

inline std::vector<KernelDemand> read_demands() { return {{"read_only", plan_read(1, 1).threads, 0}}; }

}  // namespace vllm_rocm
