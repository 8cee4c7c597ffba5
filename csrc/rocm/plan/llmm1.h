// The plan of LLMM1: a workgroup for each few rows, and a thread for each 8 of k.
#pragma once

#include <vector>

#include "plan/geometry.h"
#include "platform/arch.h"

namespace vllm_rocm {

inline constexpr int kLlmm1Rows[] = {2, 4, 8, 16};
inline constexpr int kLlmm1MaxThreads = 1024;
inline constexpr int kLlmm1LanesPerRow = 16;  // In the second stage.

struct Llmm1Plan {
  int rows_index;
  Geometry geometry;
};

inline Llmm1Plan plan_llmm1(const Arch& arch, int m, int k, int64_t rows_per_block) {
  int index = 1;  // Any other count acts as 4.
  for (int i = 0; i < static_cast<int>(std::size(kLlmm1Rows)); ++i) {
    if (kLlmm1Rows[i] == rows_per_block) index = i;
  }
  const int rows = kLlmm1Rows[index];
  const int waves =
      static_cast<int>(ceil_div(std::clamp(k / 8, rows * kLlmm1LanesPerRow, kLlmm1MaxThreads), arch.wave));
  return {index, {ceil_div(m, rows), 1, waves * arch.wave, rows * waves * 4}};
}

inline std::vector<KernelDemand> llmm1_demands(const Arch& arch) {
  std::vector<KernelDemand> demands;
  for (const int rows : kLlmm1Rows) {
    const Geometry largest = plan_llmm1(arch, 1, kMaxExtent, rows).geometry;
    for (const DType dtype : {DType::kF16, DType::kBf16}) {
      demands.push_back({template_name("LLGemm1_kernel", dtype, rows), largest.threads, largest.lds_bytes});
    }
  }
  return demands;
}

}  // namespace vllm_rocm
