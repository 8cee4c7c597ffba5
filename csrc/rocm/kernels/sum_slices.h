// The second kernel of a GEMM whose k was sliced: a thread for each element of Y adds its partials in order.
#pragma once

#include "kernels/gemm_share.h"

namespace vllm_rocm {

struct sum_slices {
  struct Args {
    GemmOutput out;
    int slices;
  };
  static constexpr int kMaxThreads = kSumSlicesThreads;
  static constexpr bool kUsesMatrix = false;

  template <class G>
  static DEVICE void run(const Args& args, Block block) {
    const GemmOutput& out = args.out;
    const int token = block.slice, row = static_cast<int>(block.index) * kSumSlicesThreads + thread_index();
    if (row >= out.m) return;
    float sum = 0.0f;
    for (int64_t slice = 0; slice < args.slices; ++slice) sum += out.partials[(slice * out.n + token) * out.m + row];
    store_result(out, token, row, sum);
  }
};

}  // namespace vllm_rocm
