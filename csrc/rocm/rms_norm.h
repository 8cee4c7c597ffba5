// The norms' launcher. It takes checked arguments and never sees torch.
#pragma once

#include "plan/norm.h"
#include "platform/device.h"

namespace vllm_rocm {

inline constexpr int kNormOuterDims = 3;

struct NormRows {
  char* data;
  int64_t stride[kNormOuterDims];  // In bytes, innermost first.
};

struct NormArgs {
  uint32_t rows;
  int width;
  uint32_t inner_size, middle_size;  // Of the outer dimensions. An inner size of 0 says that there is only one.
  int lanes, lanes_log2;             // The logarithm is rounded up.
  uint32_t rows_per_block, rows_per_pass;
  float inverse_width, epsilon, weight_offset;
  bool sigmoid;
  const char* weight;  // May be null.
  NormRows x, out;
  NormRows other;  // The residual or the gate.
  float* rstd;     // May be null.
};

void launch_norm(const NormProblem& problem, NormArgs args, const Queue& queue);

}  // namespace vllm_rocm
