#pragma once

#include "torch/argument.h"

namespace vllm_rocm::ops {

// Only reads `data`. For benchmarks.
void read_only(const Tensor& data, const Tensor& witness, int64_t iterations);

}  // namespace vllm_rocm::ops
